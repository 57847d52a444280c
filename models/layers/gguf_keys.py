"""What GGUF calls the settings and the tensors that most families have."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from hloserve.common.errors import HloserveError
from hloserve.models.layers.fields import MAX_LAYERS

SIGMOID = 2  # as an `expert_gating_func`

USUAL_NAMES = {
    r"^blk\.": "layers.",
    r"^token_embd\.": "embed_tokens.",
    r"^output_norm\.": "norm.",
    r"^output\.": "lm_head.",
    r"^rope_(freqs|factors_long|factors_short)\.weight": None,  # they are read as settings
    r"\.attn_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.attn_([qkv])\.": r".self_attn.\1_proj.",
    r"\.attn_output\.": ".self_attn.o_proj.",
    r"\.attn_([qk])_norm\.": r".self_attn.\1_norm.",
    r"\.ffn_(gate|up|down)\.": r".mlp.\1_proj.",
    r"\.ffn_(gate|up|down)_shexp\.": r".mlp.shared_experts.\1_proj.",
    r"\.ffn_(gate|up|down|gate_up)_exps\.weight": r".mlp.experts.\1_proj",
    r"\.ffn_gate_inp\.": ".mlp.gate.",
    r"\.exp_probs_b\.bias": ".mlp.expert_bias",
}
SANDWICH_NAMES = {
    r"\.post_attention_norm\.": ".post_attention_layernorm.",
    r"\.(ffn|pre_ffw)_norm": ".pre_feedforward_layernorm",
    r"\.post_ffw_norm": ".post_feedforward_layernorm",
}
STATE_NAMES: dict[str, Any] = {
    r"\.ssm_a$": lambda decay: np.log(-decay),
    r"ssm_a\Z": {"self_attn.A_log": np.ravel},
    r"ssm_conv1d\.weight": {"self_attn.conv1d.weight": np.transpose},
    r"ssm_conv1d": "self_attn.conv1d",
    r"ssm_dt\.bias": "self_attn.dt_bias",
    r"ssm_out": "self_attn.out_proj",
}
_USUAL_FIELDS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
_ROPE_FIELDS = {
    "rope_theta": "rope.freq_base",
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
}
# The tensors' shapes say these again, or they change no result.
_HARMLESS = {"vocab_size", "attention.value_length", "rope.scaling.finetuned", "pooling_type"}
_HARMLESS |= {"attention.value_length_swa"}


def less_one(weight: np.ndarray) -> np.ndarray:
    """Where a family adds one to a norm's weight, the file has that sum."""
    return weight - 1


class Metadata:
    """A file's keys that start with its architecture's name, without that name."""

    def __init__(
        self,
        keys: Mapping[str, Any],
        shapes: Mapping[str, tuple[int, ...]],
        read: Callable[[str], np.ndarray],
    ) -> None:
        self._keys, self.shapes, self._read, self._seen = keys, shapes, read, set(_HARMLESS)

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise HloserveError(f"its metadata lacks {key}; convert the model again")
        return value

    def get(self, key: str, default: Any = None) -> Any:
        self._seen.add(key)
        return self._keys.get(key, default)

    def fields(self, **keys: str) -> dict[str, Any]:
        """Each of these keys that the file has, under the name of its keyword."""
        return {name: self[key] for name, key in keys.items() if key in self._keys}

    def unread(self) -> dict[str, Any]:
        """The keys that nothing asked for, and that switch something on."""
        return {key: value for key, value in self._keys.items() if value and key not in self._seen}

    def has(self, tensor: str) -> bool:
        """Whether any layer has that tensor."""
        return any(name.endswith(f".{tensor}") for name in self.shapes)

    def numbers(self, tensor: str) -> list[float]:
        if len(shape := self.shapes[tensor]) != 1 or shape[0] > 1 << 16:
            raise HloserveError(f"{tensor} has shape {list(shape)}; it must be a short vector")
        return self._read(tensor).astype(float).tolist()

    @property
    def layers(self) -> range:
        """Those that follow them only draft."""
        count = self["block_count"] - self.get("nextn_predict_layers", 0)
        if not 0 < count <= self["block_count"] <= MAX_LAYERS:
            raise HloserveError(f"block_count is {self['block_count']}; at most {MAX_LAYERS} fit")
        return range(count)

    def per_layer(self, key: str) -> list[Any]:
        value = self[key]
        return [value[i] if isinstance(value, list) else value for i in self.layers]

    def layer_types(self, flags: Iterable[Any], true: str, false: str) -> list[str]:
        return [true if flag else false for _, flag in zip(self.layers, flags, strict=False)]

    def windows(self) -> dict[str, Any]:
        """The fields that say which layers see how far."""
        fields = {"sliding_window": self.get("attention.sliding_window")}
        if isinstance(flags := self.get("attention.sliding_window_pattern"), int):
            flags = [(layer + 1) % flags for layer in self.layers]
        types = flags and self.layer_types(flags, "sliding_attention", "full_attention")
        return fields | {"layer_types": types}

    def rope(self) -> dict[str, Any]:
        rope = self.fields(**_ROPE_FIELDS)
        if rope.get("rope_type", "none") == "none":
            rope = self.fields(rope_theta="rope.freq_base")
        if "rope_freqs.weight" in self.shapes:
            rope |= {"rope_type": "slowed", "factors": self.numbers("rope_freqs.weight")}
        return rope

    def usual_fields(self) -> dict[str, Any]:
        """As config.json names them."""
        if self.get("attention.causal") is False:
            raise HloserveError("attention.causal is false, which is not implemented")
        fields: dict[str, Any] = self.fields(**_USUAL_FIELDS) | {
            "vocab_size": self.shapes["token_embd.weight"][0],
            "num_hidden_layers": len(self.layers),
            "tie_word_embeddings": "output.weight" not in self.shapes,
            "attention_bias": self.has("attn_output.bias"),
            "mlp_bias": self.has("ffn_down.bias"),
            "rope_parameters": self.rope(),
        }
        fields.setdefault("num_key_value_heads", self["attention.head_count"])
        size = fields.get("head_dim") or self["embedding_length"] // self["attention.head_count"]
        turned = self.get("rope.dimension_count") or size
        # Half a step more, since the share is multiplied out and rounded down.
        share = {} if turned == size else {"partial_rotary_factor": (turned + 0.5) / size}
        return fields | {"head_dim": size} | share
