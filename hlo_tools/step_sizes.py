"""The largest step and the longest context: the user's choice, within what the program takes."""

from collections.abc import Mapping

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.options import SessionOptions
from hloserve.hlo_tools.program import Program

CPU_STEP, ACCELERATOR_STEP = {"T": 512, "R": 64}, {"T": 2048, "R": 256}
MAX_STEP_SIZES = {"T": 1 << 16, "R": 1 << 12}


def default_sizes(options: SessionOptions) -> Mapping[str, int]:
    return CPU_STEP if options.platform in (None, "cpu") else ACCELERATOR_STEP


def step_size(
    flag: str, size: str, asked: int | None, fixed: Mapping[str, int], defaults: Mapping[str, int]
) -> int:
    most = fixed.get(size, MAX_STEP_SIZES[size])
    if asked and asked > most:
        raise HloserveError(
            f"{flag} is {asked:,}, but this program takes at most {most:,}; lower it"
        )
    return asked or fixed.get(size, defaults[size])


def context_length(
    program: Program, options: SessionOptions, pages: int | None, block_size: int
) -> int:
    limits = [n for n in (program.signature.max_model_len, pages and pages * block_size) if n]
    if not limits and not options.max_model_len:
        raise HloserveError(f"{program.path} states no longest context; give --max_model_len")
    if limits and (options.max_model_len or 0) > min(limits):
        raise HloserveError(
            f"max_model_len is {options.max_model_len:,}, but the model's longest context is "
            f"{min(limits):,}; lower it"
        )
    return options.max_model_len or min(program.signature.default_model_len or min(limits), *limits)
