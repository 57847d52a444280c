"""The user's choices for a session. `None` leaves a choice to the program and the machine."""

import os
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING

from hloserve.common.errors import HloserveError

if TYPE_CHECKING:
    from hloserve.hlo_tools.adapters import Adapter

CHOICES = {
    "role": ("both", "prefill", "decode"),
    "platform": (None, "cpu", "cuda", "tpu"),
    "quantization": (None, "int8", "int4"),
}

NUM_SAMPLES, SAMPLE_TOKENS = 32, 256  # the most text that int4 is calibrated on

Samples = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class SessionOptions:
    max_tokens: int | None = None  # the default for requests that give none
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    num_blocks: int | None = None
    block_size: int | None = None  # needed for a flat pool; otherwise it must match the program
    slice_byte_size: int | None = None  # likewise
    role: str = "both"
    full_batch_size: int | None = None  # another name for max_num_seqs
    kv_cache_batch_size: int | None = None  # the full-length sequences that the pool holds
    platform: str | None = None
    tensor_parallel_size: int = 1
    quantization: str | None = None
    threads: int | None = None
    disable_passes: tuple[str, ...] = ()
    kv_cache_memory_bytes: int | None = None  # for all kinds of cache together
    lora_modules: tuple["Adapter", ...] = ()  # noqa: UP037 (`inspect.signature` would evaluate it)
    # "self", "none", or a text file, which a session takes as its token ids. By default, "self"
    # wherever that applies.
    calibration: str | os.PathLike[str] | Samples | None = None

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self) if field.default != ()):
            value = getattr(self, name)
            if name == "calibration":
                self._check_calibration()
            elif name in CHOICES:
                if value not in CHOICES[name]:
                    known = ", ".join(choice for choice in CHOICES[name] if choice)
                    raise HloserveError(f"{name} is {value!r}; choose one of {known}")
            elif value is not None and (type(value) is not int or value < 1):
                raise HloserveError(f"{name} is {value!r}; it must be a whole number, at least 1")
        if self.tensor_parallel_size is None:
            raise HloserveError("tensor_parallel_size is None; give a number, or leave it out")
        if isinstance(names := self.disable_passes, str):
            raise HloserveError(f"disable_passes is {names!r}; give a list of names")
        if self.kv_cache_memory_bytes and (self.num_blocks or self.kv_cache_batch_size):
            raise HloserveError(
                "kv_cache_memory_bytes sizes the KV pool, as num_blocks and kv_cache_batch_size "
                "do; give only one"
            )
        if len({self.full_batch_size, self.max_num_seqs} - {None}) > 1:
            raise HloserveError(
                f"full_batch_size is {self.full_batch_size} but max_num_seqs is "
                f"{self.max_num_seqs}; they mean the same, so give only one"
            )

    @property
    def calibrates(self) -> bool:
        return self.quantization == "int4" and self.calibration != "none"

    @property
    def calibration_file(self) -> str | None:
        is_named = isinstance(given := self.calibration, str | os.PathLike)
        return str(given) if is_named and given not in ("self", "none") else None

    def _check_calibration(self) -> None:
        given = self.calibration
        are_samples = isinstance(given, tuple) and all(
            isinstance(sample, tuple) and sample and all(type(t) is int and t >= 0 for t in sample)
            for sample in given
        )
        if given is not None and not (
            given and (are_samples or isinstance(given, str | os.PathLike))
        ):
            raise HloserveError(f"calibration is {given!r:.80}; give self, none or a text file")
        if given not in (None, "none") and self.quantization != "int4":
            raise HloserveError("calibration is only for quantization=int4; leave it out")
