"""`hloserve serve`."""

import gc
import logging
import os

from absl import flags

from hloserve.cli.flags import API_KEY_VARIABLE, TRANSFER
from hloserve.cli.loading import load_llm
from hloserve.common.errors import HloserveError
from hloserve.serving.server.listener import Listener

logger = logging.getLogger(__name__)


def run(values: flags.FlagValues) -> None:
    api_key = os.environ.get(API_KEY_VARIABLE) if values.api_key is None else values.api_key
    if api_key is not None and not (api_key := api_key.strip()):
        raise HloserveError(f"--api_key or ${API_KEY_VARIABLE} is empty; give a key, or unset it")
    with (
        Listener(values.host, values.port) as listener,
        load_llm(values, chat_template=values.chat_template, **TRANSFER.given(values)) as llm,
    ):
        from hloserve.serving.server.app import AppOptions, create_app

        if not listener.is_loopback and not api_key:
            logger.warning("Anyone who reaches %s can use the model; set --api_key", listener.url)
        options = AppOptions(
            model_names=values.served_model_name or [values.model],
            max_num_queued_reqs=values.max_num_queued_reqs,
            api_key=api_key,
            allowed_origins=values.allowed_origins or (),
        )
        app = create_app(llm, options)
        gc.freeze()  # or every full collection walks JAX's objects, and stalls all streams
        listener.serve(app, values.shutdown_timeout, llm.engine)
        if (failure := llm.engine.failure) is not None:
            raise HloserveError(f"the engine died of {failure!r}; start the server again")
