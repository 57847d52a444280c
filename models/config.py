"""Reads config.json into the description of a decoder, refusing what is not implemented."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from hloserve.hlo_tools.errors import HloserveError
from hloserve.models.json_file import read_json
from hloserve.models.rope import ROPE_TYPES, Rope

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}

# Fields that change the result, each with the value at which it does nothing.
_UNIMPLEMENTED: dict[str, Any] = {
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
    "n_shared_experts": 0,
    "no_rope_layers": [],
    "partial_rotary_factor": 1,
    "per_layer_config": {},
    "residual_multiplier": 1,
    "rope_interleaved": False,
    "shared_expert_intermediate_size": 0,
    "use_mrope": False,
}
_UNIMPLEMENTED_IN: dict[str, dict[str, Any]] = {
    "llama": {"sliding_window": None, "use_sliding_window": False},
    "qwen2": {"mlp_bias": False},
    "qwen3": {"mlp_bias": False},
    "qwen3_moe": {"mlp_bias": False},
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
    attention_bias: bool = False
    mlp_bias: bool = False
    rope: Rope

    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    max_window_layers: int = 28
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None

    num_experts: int = Field(
        128, ge=0, le=4096, validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[int, ...] = ()

    @property
    def kv_shape(self) -> tuple[int, int]:
        """The number of KV heads, and the size of any head."""
        usual = 128 if self.model_type == "qwen3" else self.hidden_size // self.num_attention_heads
        return self.num_key_value_heads or self.num_attention_heads, self.head_dim or usual

    @property
    def max_model_len(self) -> int:
        return min(self.rope.context(self.max_position_embeddings), 2**31 - 1)

    @property
    def activation(self) -> str:
        return "gelu_tanh" if self.hidden_act.startswith("gelu") else "silu"

    @property
    def has_qk_norm(self) -> bool:
        return self.model_type in ("qwen3", "qwen3_moe")

    @property
    def has_qkv_bias(self) -> bool:
        return self.model_type == "qwen2" or self.attention_bias

    @property
    def has_output_bias(self) -> bool:
        return self.model_type != "qwen2" and self.attention_bias

    def window(self, layer: int) -> int:
        """How many positions the layer sees; 0 for all."""
        if self.layer_types is not None:
            slides = self.layer_types[layer] == "sliding_attention"
        else:
            slides = self.model_type == "qwen3_moe" or layer >= self.max_window_layers
        return (self.sliding_window or 0) if slides and self.use_sliding_window else 0

    def has_experts(self, layer: int) -> bool:
        is_sparse = layer not in self.mlp_only_layers and not (layer + 1) % self.decoder_sparse_step
        return self.model_type == "qwen3_moe" and self.num_experts > 0 and is_sparse


def read_config(path: Path) -> DecoderConfig:
    raw = read_json(path)
    try:
        _refuse_unimplemented(raw)
        # A null means "the default", except that a null window is no window.
        fields = _without_nulls(raw) | {"sliding_window": raw.get("sliding_window", 4096) or None}
        fields.setdefault(
            "max_position_embeddings", 2048 if raw["model_type"] == "llama" else 32768
        )
        config = _validated(DecoderConfig, fields | {"rope": Rope()})
        rope = _read_rope(fields, config.max_position_embeddings)
        config = config.model_copy(update={"rope": rope})
        _check_consistent(config)
    except HloserveError as error:
        raise HloserveError(f"{path}: {error}") from None
    return config


def _refuse_unimplemented(raw: Mapping[str, Any]) -> None:
    model_type, named = raw.get("model_type"), raw.get("architectures")
    is_known = isinstance(model_type, str) and model_type in ARCHITECTURES
    if not is_known or (named and named != [ARCHITECTURES[raw["model_type"]]]):
        raise HloserveError(
            f"model_type {model_type!r} with architectures {named!r} is not supported; use one "
            f"of {', '.join(ARCHITECTURES.values())}, or write the model with "
            "hloserve.models.export (docs/own-model.md)"
        )
    for name in ("quantization_config", "quantization", "compression_config"):
        if raw.get(name):
            raise HloserveError(
                f"the checkpoint is already quantised (it has {name}); use the original bf16 or "
                "f16 checkpoint, with --quantization=int8 or int4 to make it small"
            )
    for name, neutral in (_UNIMPLEMENTED | _UNIMPLEMENTED_IN[raw["model_type"]]).items():
        if raw.get(name) not in (None, neutral):
            raise HloserveError(
                f"{name} is {raw[name]!r}, which is not implemented for {model_type}; remove it "
                "if the model does not need it, or use another checkpoint"
            )


def _read_rope(fields: Mapping[str, Any], context: int) -> Rope:
    rope: dict[str, Any] = {"original_max_position_embeddings": context}
    rope["rope_theta"] = fields.get("rope_theta", 10_000.0)
    rope_type = "default"
    # rope_scaling goes last: people add it by hand to files that have rope_parameters.
    for name in ("rope_parameters", "rope_scaling"):
        if not isinstance(section := fields.get(name, {}), dict):
            raise HloserveError(f"{name} is {section!r}; it must be an object, in braces")
        section = _without_nulls(section)
        rope_type = section.pop("rope_type", section.pop("type", rope_type))
        rope |= section
    if not isinstance(rope_type, str) or rope_type not in ROPE_TYPES:
        known = ", ".join(ROPE_TYPES)
        raise HloserveError(f"rope_type {rope_type!r} is not implemented; use one of {known}")
    if original := fields.get("original_max_position_embeddings"):
        rope["original_max_position_embeddings"] = original
    return _validated(ROPE_TYPES[rope_type], rope, f" (rope_type is {rope_type!r})")


def _check_consistent(config: DecoderConfig) -> None:
    kv_heads, head_dim = config.kv_shape
    layers = range(config.num_hidden_layers)
    if config.num_attention_heads % kv_heads:
        raise HloserveError(
            f"num_attention_heads is {config.num_attention_heads}; it must be a multiple of "
            f"num_key_value_heads, which is {kv_heads}"
        )
    if head_dim % 2 or not head_dim:
        raise HloserveError(f"head_dim is {head_dim}; rotary embedding needs an even number")
    if (types := config.layer_types) is not None:
        if len(types) != len(layers):
            raise HloserveError(
                f"layer_types has {len(types)} entries; it needs one for each of the "
                f"{len(layers)} layers of num_hidden_layers"
            )
        if "sliding_attention" in types and not any(map(config.window, layers)):
            raise HloserveError(
                "layer_types has sliding_attention; it needs use_sliding_window and sliding_window"
            )
    if any(map(config.has_experts, layers)):
        if config.num_experts_per_tok > config.num_experts:
            raise HloserveError(
                f"num_experts_per_tok is {config.num_experts_per_tok}; it must be at most "
                f"num_experts, which is {config.num_experts}"
            )
        if config.activation != "silu":
            raise HloserveError(f"hidden_act is {config.hidden_act!r}; experts support only silu")


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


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
