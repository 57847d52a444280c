"""The user's choices for an engine, beyond those of its session."""

import os
from dataclasses import dataclass, field, fields
from pathlib import Path

from hloserve.common.errors import HloserveError

SECRET_VARIABLE = "HLOSERVE_KV_SECRET"
MIN_SECRET_LENGTH = 16
MAX_SPECULATIVE_TOKENS = 32
SPECULATIVE = ("auto", "off", "self", "ngram", "mtp")


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    enable_prefix_caching: bool = True

    speculative: str | None = "auto"  # or "off", "self" (a 4-bit copy), "ngram" or "mtp"
    draft_model: Path | None = None  # a bundle with the same tokenizer
    num_speculative_tokens: int = 8  # the longest draft

    kv_address: str | None = None  # where a prefill worker serves its blocks
    kv_secret: str | None = field(default_factory=lambda: os.getenv(SECRET_VARIABLE), repr=False)
    kv_lease_s: float = 30.0

    kv_cache_dir: Path | None = None
    kv_cache_dir_gib: float = 16.0
    kv_host_gib: float | None = None  # for evicted blocks; by default 4, and 0 on the CPU

    def __post_init__(self) -> None:
        if not isinstance(caching := self.enable_prefix_caching, bool):
            raise HloserveError(f"enable_prefix_caching is {caching!r}; it must be true or false")
        if self.speculative not in (None, *SPECULATIVE):
            known = ", ".join(SPECULATIVE)
            raise HloserveError(f"speculative is {self.speculative!r}; choose one of {known}")
        if self.draft_model and self.speculative not in (None, "auto"):
            raise HloserveError("speculative and draft_model are both set; give only one")
        for name, kinds, low, high in (
            ("num_speculative_tokens", (int,), 1, MAX_SPECULATIVE_TOKENS),
            ("kv_lease_s", (int, float), 0.001, 86_400),
            ("kv_cache_dir_gib", (int, float), 1e-6, 1_000_000),
            ("kv_host_gib", (int, float, type(None)), 0, 1_000_000),
        ):
            value = getattr(self, name)
            if type(value) not in kinds or not low <= (value or 0) <= high:
                raise HloserveError(f"{name} is {value!r}; it must be from {low} to {high:,}")
        if not self.enable_prefix_caching and (self.kv_cache_dir or self.kv_host_gib):
            raise HloserveError(
                "kv_cache_dir and kv_host_gib extend the prefix cache, but enable_prefix_caching "
                "is off; turn it on"
            )

    def check_for_encoder(self) -> None:
        for name in (each.name for each in fields(self)):
            is_idle = name in ("kv_secret", "enable_prefix_caching") or getattr(self, name) == "off"
            if not is_idle and getattr(self, name) not in (None, getattr(EngineOptions, name)):
                raise HloserveError(
                    f"{name} is for a model that generates, and this one does not; leave it out"
                )

    def check_role(self, role: str) -> None:
        """Raises unless these options suit a session's role. Call it before loading a model."""
        if role != "both" and len(self.kv_secret or "") < MIN_SECRET_LENGTH:
            raise HloserveError(
                f"role {role} needs a secret of at least {MIN_SECRET_LENGTH} characters, the same "
                f"on every worker; make one with: export {SECRET_VARIABLE}=$(openssl rand -hex 32)"
            )
        if role == "prefill" and self.kv_address is None:
            raise HloserveError(
                "role prefill needs kv_address; give the HOST:PORT at which decode workers reach it"
            )
        if role != "prefill" and self.kv_address is not None:
            raise HloserveError(
                f"kv_address is {self.kv_address!r}, but role {role} serves no blocks; "
                "add --role=prefill, or leave kv_address out"
            )
        if role == "prefill" and (self.speculative in ("self", "ngram", "mtp") or self.draft_model):
            raise HloserveError(
                "role prefill does not decode; give speculative or draft_model to the decode worker"
            )
