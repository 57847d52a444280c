"""`hloserve generate`."""

import logging
import sys
from pathlib import Path

from absl import flags

from hloserve.cli.flags import SAMPLING
from hloserve.cli.loading import framing, load_llm
from hloserve.cli.terminal import show_reply
from hloserve.common.errors import HloserveError
from hloserve.runtime.requests.sampling_params import SamplingParams
from hloserve.serving.limits import MAX_BODY_BYTES

logger = logging.getLogger(__name__)


def run(values: flags.FlagValues) -> int:
    if values.prompt is not None and values.input is not None:
        raise HloserveError("generate takes either --prompt=TEXT or --input=FILE.jsonl")
    if values.prompt == "":
        raise HloserveError("--prompt is empty; give some text")
    if values.output and not values.input:
        raise HloserveError("--output goes with --input; redirect the answer to --prompt with >")
    if values.overwrite and not values.output:
        raise HloserveError("--overwrite goes with --output")
    if values.raw and (values.system or values.chat_template):
        raise HloserveError("--raw applies no chat template, so it takes no --system or template")
    params = SamplingParams(**SAMPLING.given(values))
    if values.input is None:
        text = values.prompt or _piped_prompt()
        with load_llm(values, chat_template=values.chat_template) as llm:
            show_reply(llm.stream(framing(llm, values.raw, values.system)(text), params))
        return 0
    return _run_batch(values)


def _piped_prompt() -> str:
    """Without the line end that `echo` and editors add."""
    data = (
        sys.stdin.buffer.read(MAX_BODY_BYTES + 1) if sys.stdin and not sys.stdin.isatty() else b""
    )
    if len(data) > MAX_BODY_BYTES:
        raise HloserveError(f"the piped prompt is over {MAX_BODY_BYTES:,} bytes; shorten it")
    try:
        text = data.decode("utf-8-sig").removesuffix("\n").removesuffix("\r")
    except UnicodeDecodeError as error:
        raise HloserveError(f"the piped prompt is not UTF-8 at byte {error.start:,}") from None
    if not text:
        raise HloserveError("generate needs --prompt=TEXT, a piped prompt, or --input=FILE.jsonl")
    return text


def _run_batch(values: flags.FlagValues) -> int:
    from hloserve.cli.batch.identity import job_hash
    from hloserve.cli.batch.job import BatchJob
    from hloserve.cli.batch.lines import open_input, read_lines
    from hloserve.cli.batch.output import Output

    path = Path(values.output).expanduser() if values.output else None
    with open_input(values.input) as file:
        if path and path.is_file() and path.samefile(file.name):
            raise HloserveError(f"--output and --input are both {path}; choose another output")
        with Output(path, job_hash(values)) as output:
            output.open()
            lines = read_lines(file) if values.overwrite else output.unfinished(read_lines(file))
            if output.num_kept:
                logger.info("Keeping the %d results in %s", output.num_kept, path)
            with load_llm(values, chat_template=values.chat_template) as llm:
                output.begin()
                job = BatchJob(
                    llm,
                    values.model,
                    SAMPLING.given(values),
                    framing(llm, values.raw, values.system),
                    output,
                )
                return 1 if job.run(lines) else 0
