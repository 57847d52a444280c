"""The settings that every decoder has. An architecture adds its own in a subclass."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field

from hloserve.common.errors import HloserveError
from hloserve.common.text_files import without_nulls
from hloserve.models.layers.basic import Activation, LayerNorm, RMSNorm, op_activation
from hloserve.models.layers.fields import Depth, Size, validated
from hloserve.models.layers.rope import ROPE_SECTIONS, ProportionalRope, Rope, read_rope, section_of

# Fields that change the result, each with the value at which it does nothing. Any other value is
# refused, unless the architecture's config declares the field.
_NEUTRAL: dict[str, Any] = {
    "add_cross_attention": False,
    "attention_chunk_size": None,
    "attention_multiplier": None,
    "attn_logit_softcapping": None,
    "clip_qkv": None,
    "dual_chunk_attention_config": None,
    "embedding_multiplier": 1,
    "final_logit_softcapping": None,
    "is_causal": True,
    "is_encoder_decoder": False,
    "logits_scaling": 1,
    "mlp_bias": False,
    "n_shared_experts": 0,
    "no_rope_layers": [],
    "partial_rotary_factor": 1,
    "per_layer_config": {},
    "residual_multiplier": 1,
    "rope_interleaved": False,
    "shared_expert_intermediate_size": 0,
    "sliding_window": None,
    "use_bidirectional_attention": False,
    "use_mrope": False,
    "use_sliding_window": False,
}


class DecoderConfig(BaseModel):
    """Fields are named, and default, as in transformers."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)
    default_theta: ClassVar[float] = 10_000.0
    norm_offset: ClassVar[float] = 0  # that the family adds to each norm's weight
    nullable: ClassVar[tuple[str, ...]] = ()  # fields where a null means none, and not the default
    in_rope_section: ClassVar[tuple[str, ...]] = ()  # own fields that the file keeps there

    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Depth
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: Activation = "silu"
    max_position_embeddings: Size
    rms_norm_eps: float = Field(1e-6, ge=0)
    tie_word_embeddings: bool = False
    rope: Rope

    @classmethod
    def from_json(cls, raw: Mapping[str, Any]) -> Self:
        for name, neutral in _NEUTRAL.items():
            if name not in cls.model_fields and raw.get(name) not in (None, neutral):
                raise HloserveError(
                    f"{name} is {raw[name]!r}, which is not implemented for {raw['model_type']}; "
                    "remove it if the model does not need it, or use another checkpoint"
                )
        fields = cls.given_fields(raw)
        for name in ROPE_SECTIONS:
            section = fields[name] = section_of(fields, name)
            fields |= {key: section.pop(key) for key in cls.in_rope_section if key in section}
        config = validated(cls, fields | {"rope": Rope()})
        config = config.model_copy(update=config.ropes(fields))
        config.check()
        return config

    @classmethod
    def given_fields(cls, raw: Mapping[str, Any]) -> dict[str, Any]:
        nulls = {name: None for name in cls.nullable if name in raw and not raw[name]}
        return without_nulls(raw) | nulls

    def ropes(self, fields: Mapping[str, Any]) -> dict[str, Rope]:
        """The values of the fields that hold a `Rope`."""
        return {"rope": read_rope(fields, self.max_position_embeddings, self.default_theta)}

    def check(self) -> None:
        """Raises if fields contradict each other."""
        kv_heads, head_dim = self.kv_shape
        if self.num_attention_heads % kv_heads:
            raise HloserveError(
                f"num_attention_heads is {self.num_attention_heads}; it must be a multiple of "
                f"num_key_value_heads, which is {kv_heads}"
            )
        part = self.rope.partial_rotary_factor
        is_read = "partial_rotary_factor" in type(self).model_fields
        if part != 1 and not is_read and not isinstance(self.rope, ProportionalRope):
            raise HloserveError(
                f"partial_rotary_factor is {part}, which is not implemented for {self.model_type}"
            )
        self.rope.check(head_dim)

    def check_layers(self, name: str) -> None:
        """Raises unless that field is missing, or lists every layer."""
        if (listed := getattr(self, name)) is not None and len(listed) != self.num_hidden_layers:
            raise HloserveError(
                f"{name} has {len(listed)} entries; it needs one for each of the "
                f"{self.num_hidden_layers} layers of num_hidden_layers"
            )

    def check_at_most(self, name: str, limit: str) -> None:
        if (getattr(self, name) or 0) > (getattr(self, limit) or 0):
            raise HloserveError(
                f"{name} is {getattr(self, name)}; it must be at most {limit}, which is "
                f"{getattr(self, limit)}"
            )

    def norm(self, size: int | None = None) -> RMSNorm | LayerNorm:
        return RMSNorm(size or self.hidden_size, self.rms_norm_eps, self.norm_offset)

    @property
    def kv_shape(self) -> tuple[int, int]:
        """The number of KV heads, and the size of any head."""
        head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        return self.num_key_value_heads or self.num_attention_heads, head_dim

    @property
    def max_model_len(self) -> int:
        return min(self.rope.context(self.max_position_embeddings), 2**31 - 1)

    @property
    def activation(self) -> str:
        return op_activation(self.hidden_act)
