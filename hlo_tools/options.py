"""The user's choices for a session. `None` leaves a choice to the program and the machine."""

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
    lora_modules: tuple["Adapter", ...] = ()

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self) if field.default != ()):
            value = getattr(self, name)
            if name in CHOICES:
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
