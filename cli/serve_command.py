"""`hloserve serve`."""

import gc
import json
import logging
import os
from contextlib import suppress
from functools import partial
from typing import Any

from absl import flags

from hloserve.cli.flags import API_KEY_VARIABLE, SAMPLING_DEFAULTS
from hloserve.cli.loading import load_llm
from hloserve.cli.logs import log_for_an_operator
from hloserve.common.errors import HloserveError
from hloserve.runtime.requests.sampling_params import SamplingParams
from hloserve.serving.llm import LLM
from hloserve.serving.prompt.prompts import Chat
from hloserve.serving.server.defaults import NO_DEFAULTS, Defaults
from hloserve.serving.server.listener import Listener

logger = logging.getLogger(__name__)


def run(values: flags.FlagValues) -> None:
    log_for_an_operator(values.log_level, values.log_format == "json")
    variables = _template_variables(values.default_chat_template_kwargs or "{}")
    defaults = Defaults(SAMPLING_DEFAULTS.given(values), variables)
    api_key = os.environ.get(API_KEY_VARIABLE) if values.api_key is None else values.api_key
    if api_key is not None and not (api_key := api_key.strip()):
        raise HloserveError(f"--api_key or ${API_KEY_VARIABLE} is empty; give a key, or unset it")
    with Listener(values.host, values.port) as listener, load_llm(values) as llm:
        from hloserve.cli.inspect_command import describe_running
        from hloserve.serving.server.app import AppOptions, create_app

        if defaults != NO_DEFAULTS:
            llm.check_generates()
        if variables:
            _try_template(llm, defaults)
        if not listener.is_loopback and not api_key:
            logger.warning("Anyone who reaches %s can use the model; set --api_key", listener.url)
        options = AppOptions(
            model_names=values.served_model_name or [values.model],
            max_num_queued_reqs=values.max_num_queued_reqs,
            api_key=api_key,
            allowed_origins=values.allowed_origins or (),
            defaults=defaults,
            inspect=partial(describe_running, llm.bundle, llm.session_options, llm.config),
        )
        app = create_app(llm, options)
        gc.freeze()  # or every full collection walks JAX's objects, and stalls all streams
        listener.serve(app, values.shutdown_timeout, llm.runner)
        if (failure := llm.runner.failure) is not None:
            raise HloserveError(f"the engine died of {failure!r}; start the server again")


def _template_variables(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(variables := json.loads(text), dict):
            return variables
    raise HloserveError(
        f"--default_chat_template_kwargs is {text!r:.80}; give a JSON object, such as "
        '{"enable_thinking": false}'
    )


def _try_template(llm: LLM, defaults: Defaults) -> None:
    """Variables that the template refuses must stop the start, not fail every request."""
    try:
        llm.jobs.build(
            defaults.for_prompt(Chat([{"role": "user", "content": "Hi"}])), SamplingParams()
        )
    except HloserveError as error:
        raise HloserveError(f"--default_chat_template_kwargs: {error}") from None
