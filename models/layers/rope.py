"""Rotary frequencies, and the ways that checkpoints stretch them for longer contexts."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat

from hloserve.common.errors import HloserveError
from hloserve.common.text_files import without_nulls
from hloserve.models.layers.fields import validated


class Rope(BaseModel):
    """Plain rotary embedding. Fields are named as in config.json, and no other is accepted."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    rope_theta: float = Field(default=10_000.0, gt=1)
    partial_rotary_factor: float = Field(default=1, gt=0, le=1)
    original_max_position_embeddings: int = Field(default=2048, gt=0, lt=2**31)

    def inverse_frequencies(self, head_dim: int) -> np.ndarray:
        size = int(head_dim * self.partial_rotary_factor)
        return self.rope_theta ** -(np.arange(0, size, 2) / size)

    @property
    def scale(self) -> float:
        """What the cosines and sines are multiplied by."""
        return 1.0

    def context(self, max_position_embeddings: int) -> int:
        return max_position_embeddings

    @property
    def short_context(self) -> int | None:
        """Past this length, other frequencies are used."""
        return None

    def check(self, head_dim: int) -> None:
        size = int(head_dim * self.partial_rotary_factor)
        if head_dim % 2 or size % 2 or not size:
            raise HloserveError(
                f"head_dim is {head_dim}, of which {size} turn; rotary embedding needs even numbers"
            )


class ProportionalRope(Rope):
    """Has the frequencies of a whole head, and stops all but the fastest."""

    factor: float = Field(default=1, gt=0, lt=2**31)

    def inverse_frequencies(self, head_dim: int) -> np.ndarray:
        plain = self.rope_theta ** -(np.arange(0, head_dim, 2) / head_dim) / self.factor
        return plain * (np.arange(len(plain)) < self.partial_rotary_factor * head_dim // 2)

    def check(self, head_dim: int) -> None:
        Rope().check(head_dim)


class LongRope(Rope):
    """Slows each frequency by a factor of its own: one set up to the original context, one past."""

    short_factor: tuple[PositiveFloat, ...]
    long_factor: tuple[PositiveFloat, ...]
    factor: PositiveFloat
    attention_factor: PositiveFloat | None = None

    def inverse_frequencies(self, head_dim: int) -> np.ndarray:
        """The short set, and the long one."""
        return super().inverse_frequencies(head_dim) / [self.short_factor, self.long_factor]

    @property
    def scale(self) -> float:
        growth = math.log(max(self.factor, 1), max(self.original_max_position_embeddings, 2))
        return self.attention_factor or math.sqrt(1 + growth)

    @property
    def short_context(self) -> int:
        return self.original_max_position_embeddings

    def check(self, head_dim: int) -> None:
        super().check(head_dim)
        count = int(head_dim * self.partial_rotary_factor) // 2
        if {len(self.short_factor), len(self.long_factor)} != {count}:
            raise HloserveError(f"short_factor and long_factor must each have {count} numbers")


class SlowedRope(Rope):
    """Slows each frequency by a factor of its own, as GGUF files write some other kinds."""

    factors: tuple[PositiveFloat, ...]

    def inverse_frequencies(self, head_dim: int) -> np.ndarray:
        return super().inverse_frequencies(head_dim) / self.factors

    def check(self, head_dim: int) -> None:
        super().check(head_dim)
        if len(self.factors) != (count := int(head_dim * self.partial_rotary_factor) // 2):
            raise HloserveError(f"the rotary factors must be {count} numbers")


class LinearRope(Rope):
    """Slows every frequency by `factor`."""

    factor: float = Field(gt=0, lt=2**31)

    def inverse_frequencies(self, head_dim: int) -> np.ndarray:
        plain = super().inverse_frequencies(head_dim)
        slowed = np.clip(self._slowed_share(plain), 0, 1)
        return plain * (1 - slowed + slowed / self.factor)

    def _slowed_share(self, plain: np.ndarray) -> np.ndarray:
        return np.ones_like(plain)


class Llama3Rope(LinearRope):
    """Slows the frequencies that turn only a few times over the original context."""

    low_freq_factor: PositiveFloat
    high_freq_factor: PositiveFloat

    def _slowed_share(self, plain: np.ndarray) -> np.ndarray:
        turns = plain * self.original_max_position_embeddings / math.tau
        width = max(self.high_freq_factor - self.low_freq_factor, 1e-9)
        return 1 - (turns - self.low_freq_factor) / width


class YarnRope(LinearRope):
    """Slows frequencies on a ramp from `beta_fast` turns to `beta_slow`, and sharpens attention."""

    attention_factor: PositiveFloat | None = None
    attn_factor: PositiveFloat = 1  # multiplies the attention factor, as in vLLM
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    mscale: float = 0
    mscale_all_dim: float = 0
    truncate: bool = True

    def _slowed_share(self, plain: np.ndarray) -> np.ndarray:
        def index_that_makes(turns: float) -> float:
            wavelength = self.original_max_position_embeddings / turns
            return len(plain) * math.log(wavelength / math.tau, self.rope_theta)

        first, last = index_that_makes(self.beta_fast), index_that_makes(self.beta_slow)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * len(plain) - 1)
        return (np.arange(len(plain)) - first) / (last - first or 1e-3)

    @property
    def scale(self) -> float:
        return self.attn_factor * self._usual_scale()

    def sharpening(self, strength: float) -> float:
        return 1 + 0.1 * math.log(max(self.factor, 1)) * strength

    def _usual_scale(self) -> float:
        if self.attention_factor:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self.sharpening(self.mscale) / self.sharpening(self.mscale_all_dim)
        return self.sharpening(1)

    def context(self, max_position_embeddings: int) -> int:
        # Qwen's users switch YaRN on by adding rope_scaling, and leave the old limit in place.
        stretched = int(self.original_max_position_embeddings * self.factor)
        return max(max_position_embeddings, stretched)


ROPE_TYPES: dict[str, type[Rope]] = {
    "default": Rope,
    "linear": LinearRope,
    "llama3": Llama3Rope,
    "longrope": LongRope,
    "proportional": ProportionalRope,
    "slowed": SlowedRope,
    "yarn": YarnRope,
}
ROPE_SECTIONS = ("rope_parameters", "rope_scaling")  # people add the second by hand, so it wins


def section_of(fields: Mapping[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(section := fields.get(name) or {}, dict):
        raise HloserveError(f"{name} is {section!r}; it must be an object, in braces")
    return without_nulls(section)


def read_rope(fields: Mapping[str, Any], context: int, theta: float) -> Rope:
    """`fields` are a config's, and `theta` is its family's default."""
    rope: dict[str, Any] = {"original_max_position_embeddings": context}
    rope["rope_theta"] = fields.get("rope_theta", theta)
    rope["partial_rotary_factor"] = fields.get("partial_rotary_factor", 1)
    rope_type = "default"
    for name in ROPE_SECTIONS:
        section = section_of(fields, name)
        rope_type = section.pop("rope_type", section.pop("type", rope_type))
        rope |= section
    if not isinstance(rope_type, str) or rope_type not in ROPE_TYPES:
        known = ", ".join(ROPE_TYPES)
        raise HloserveError(f"rope_type {rope_type!r} is not implemented; use one of {known}")
    if original := fields.get("original_max_position_embeddings"):
        rope["original_max_position_embeddings"] = original
    if rope_type == "longrope":
        original = rope["original_max_position_embeddings"]
        rope.setdefault("factor", context / original if type(original) is int and original else 1)
    return validated(ROPE_TYPES[rope_type], rope, f" (rope_type is {rope_type!r})")
