"""`hloserve generate`."""

import logging
from collections.abc import Callable
from contextlib import ExitStack

from absl import flags

from hloserve.cli.flags import SAMPLING
from hloserve.cli.loading import load_llm
from hloserve.cli.terminal import show_reply
from hloserve.common.errors import HloserveError
from hloserve.runtime.requests.sampling_params import SamplingParams
from hloserve.serving.llm import LLM
from hloserve.serving.prompt.prompts import Chat, Prompt

logger = logging.getLogger(__name__)


def run(values: flags.FlagValues) -> int:
    if (values.prompt is None) == (values.input is None):
        raise HloserveError("generate needs either --prompt=TEXT or --input=FILE.jsonl")
    if values.prompt == "":
        raise HloserveError("--prompt is empty; give some text")
    if values.output and not values.input:
        raise HloserveError("--output goes with --input; redirect the answer to --prompt with >")
    if values.raw and (values.system or values.chat_template):
        raise HloserveError("--raw applies no chat template, so it takes no --system or template")
    params = SamplingParams(**SAMPLING.given(values))
    if values.input is None:
        with load_llm(values, chat_template=values.chat_template) as llm:
            show_reply(llm.stream(_framing(llm, values)(values.prompt), params))
        return 0

    from hloserve.cli import batch_job

    with ExitStack() as stack:
        lines = stack.enter_context(batch_job.open_input(values.input))
        llm = stack.enter_context(load_llm(values, chat_template=values.chat_template))
        output = stack.enter_context(batch_job.open_output(values.output, values.input))
        job = batch_job.BatchJob(llm, SAMPLING.given(values), _framing(llm, values), output)
        return 1 if job.run(lines) else 0


def _framing(llm: LLM, values: flags.FlagValues) -> Callable[[str], Prompt]:
    """How a plain text becomes a prompt."""
    if values.raw:
        return str
    if not llm.jobs.model.templates and not values.system:
        logger.info("The model has no chat template, so it continues the prompt as it is")
        return str
    system = [{"role": "system", "content": values.system}] if values.system else []
    return lambda text: Chat([*system, {"role": "user", "content": text}])
