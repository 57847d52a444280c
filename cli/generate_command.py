"""`hloserve generate`."""

import sys

from absl import flags

from hloserve.cli.flags import SAMPLING
from hloserve.cli.loading import framing, load_llm
from hloserve.cli.terminal import show_reply
from hloserve.common.errors import HloserveError
from hloserve.runtime.requests.sampling_params import SamplingParams
from hloserve.serving.limits import MAX_BODY_BYTES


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
    if values.image and (values.raw or values.input):
        raise HloserveError(
            "--image goes with neither --raw nor --input; a line's messages hold its own"
        )
    if values.lora_modules and not values.input:
        raise HloserveError('--lora_modules goes with --input, where a line\'s "model" chooses one')
    params = SamplingParams(**SAMPLING.given(values))
    if values.input is None:
        text = values.prompt or _piped_prompt()
        with load_llm(values) as llm:
            frame = framing(llm, values.raw, values.system, values.image or ())
            show_reply(llm.stream(frame(text), params))
        return 0
    from hloserve.cli.batch.command import run_batch

    return run_batch(values)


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
