"""The settings that every decoder has. An architecture adds its own in a subclass."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from hloserve.common.errors import HloserveError
from hloserve.common.text_files import without_nulls
from hloserve.models.layers.rope import ROPE_TYPES, Rope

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
    "use_mrope": False,
    "use_sliding_window": False,
}

Size = Annotated[int, Field(gt=0, lt=2**31)]
Fields = TypeVar("Fields", bound=BaseModel)


class DecoderConfig(BaseModel):
    """Fields are named, and default, as in transformers."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: int = Field(gt=0, le=1024)
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: Literal["silu", "swish", "gelu_pytorch_tanh", "gelu_new"] = "silu"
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
        config = _validated(cls, fields | {"rope": Rope()})
        rope = _read_rope(fields, config.max_position_embeddings)
        config = config.model_copy(update={"rope": rope})
        config.check()
        return config

    @classmethod
    def given_fields(cls, raw: Mapping[str, Any]) -> dict[str, Any]:
        """A null means the default."""
        return without_nulls(raw)

    def check(self) -> None:
        """Raises if fields contradict each other."""
        kv_heads, head_dim = self.kv_shape
        if self.num_attention_heads % kv_heads:
            raise HloserveError(
                f"num_attention_heads is {self.num_attention_heads}; it must be a multiple of "
                f"num_key_value_heads, which is {kv_heads}"
            )
        if head_dim % 2 or not head_dim:
            raise HloserveError(f"head_dim is {head_dim}; rotary embedding needs an even number")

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
        return "gelu_tanh" if self.hidden_act.startswith("gelu") else "silu"


def _read_rope(fields: Mapping[str, Any], context: int) -> Rope:
    rope: dict[str, Any] = {"original_max_position_embeddings": context}
    rope["rope_theta"] = fields.get("rope_theta", 10_000.0)
    rope_type = "default"
    # rope_scaling goes last: people add it by hand to files that have rope_parameters.
    for name in ("rope_parameters", "rope_scaling"):
        if not isinstance(section := fields.get(name, {}), dict):
            raise HloserveError(f"{name} is {section!r}; it must be an object, in braces")
        section = without_nulls(section)
        rope_type = section.pop("rope_type", section.pop("type", rope_type))
        rope |= section
    if not isinstance(rope_type, str) or rope_type not in ROPE_TYPES:
        known = ", ".join(ROPE_TYPES)
        raise HloserveError(f"rope_type {rope_type!r} is not implemented; use one of {known}")
    if original := fields.get("original_max_position_embeddings"):
        rope["original_max_position_embeddings"] = original
    return _validated(ROPE_TYPES[rope_type], rope, f" (rope_type is {rope_type!r})")


def _validated(kind: type[Fields], fields: Mapping[str, Any], context: str = "") -> Fields:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        faults = []
        for fault in error.errors()[:5]:
            name = ".".join(map(str, fault["loc"]))
            if fault["type"] == "missing":
                faults.append(f"{name} is missing; add it")
            elif fault["type"] == "extra_forbidden":
                faults.append(f"{name} is not implemented; remove it")
            else:
                faults.append(f"{name} is {fault['input']!r}, but {fault['msg'].lower()}")
        raise HloserveError("; ".join(faults) + context) from None
