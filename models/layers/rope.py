"""Rotary frequencies, and the ways that checkpoints stretch them for longer contexts."""

import math
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat


class Rope(BaseModel):
    """Plain rotary embedding. Fields are named as in config.json, and no other is accepted."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    rope_theta: float = Field(default=10_000.0, gt=1)
    partial_rotary_factor: Literal[1] = 1
    original_max_position_embeddings: int = Field(default=2048, gt=0, lt=2**31)

    def inverse_frequencies(self, head_dim: int) -> np.ndarray:
        return self.rope_theta ** -(np.arange(0, head_dim, 2) / head_dim)

    @property
    def scale(self) -> float:
        """What the cosines and sines are multiplied by."""
        return 1.0

    def context(self, max_position_embeddings: int) -> int:
        return max_position_embeddings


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

    def _usual_scale(self) -> float:
        growth = 0.1 * math.log(max(self.factor, 1))
        if self.attention_factor:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth

    def context(self, max_position_embeddings: int) -> int:
        # Qwen's users switch YaRN on by adding rope_scaling, and leave the old limit in place.
        stretched = int(self.original_max_position_embeddings * self.factor)
        return max(max_position_embeddings, stretched)


ROPE_TYPES: dict[str, type[Rope]] = {
    "default": Rope,
    "linear": LinearRope,
    "llama3": Llama3Rope,
    "yarn": YarnRope,
}
