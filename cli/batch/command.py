"""`hloserve generate --input`."""

import functools
import logging
from collections.abc import Iterator
from contextlib import ExitStack

from absl import flags

from hloserve.cli.batch.identity import job_hash
from hloserve.cli.batch.job import BatchJob
from hloserve.cli.batch.lines import Line, open_input, read_lines
from hloserve.cli.batch.output import Output
from hloserve.cli.flags import SAMPLING
from hloserve.cli.loading import framing, load_llm
from hloserve.common.cache import Holder
from hloserve.common.errors import HloserveError
from hloserve.common.paths import user_path
from hloserve.models.resolve import resolve_bundle
from hloserve.serving.llm import LLM

logger = logging.getLogger(__name__)


def run_batch(values: flags.FlagValues) -> int:
    """Another job's output is refused before the model is loaded."""
    path = user_path(values.output) if values.output else None
    with ExitStack() as stack:
        file = stack.enter_context(open_input(values.input))
        if path and path.is_file() and path.samefile(file.name):
            raise HloserveError(f"--output and --input are both {path}; choose another output")

        @functools.cache  # a damaged bundle is exported again, but a pipe is read only once
        def resume(job: str) -> tuple[Output, Iterator[Line]]:
            output = stack.enter_context(Output(path, job))
            output.open()
            lines = read_lines(file) if values.overwrite else output.unfinished(read_lines(file))
            if output.num_kept:
                logger.info("Keeping the %d results in %s", output.num_kept, path)
            return output, lines

        def start() -> tuple[Output, Iterator[Line], LLM]:
            bundle = resolve_bundle(values.model, values.block_size, values.revision)
            output, lines = resume(job_hash(bundle, values))
            return output, lines, stack.enter_context(load_llm(values, bundle))

        output, lines, llm = stack.enter_context(Holder()).load(start)
        output.begin()
        frame = framing(llm, values.raw, values.system)
        job = BatchJob(llm, values.model, SAMPLING.given(values), frame, output)
        return 1 if job.run(lines) else 0
