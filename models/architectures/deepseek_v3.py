"""DeepSeek-V3 and GLM-4.7-Flash: latent attention, grouped routing and shared experts."""

from collections.abc import Mapping
from typing import Any, Literal

from hloserve.common.errors import HloserveError
from hloserve.models.layers.architecture import Architecture, Gguf, Rules
from hloserve.models.layers.decoder import Decoder, Layer
from hloserve.models.layers.feed_forward import MLP, Experts, SigmoidMixture
from hloserve.models.layers.fields import Count, Factor, Size
from hloserve.models.layers.gguf_keys import SIGMOID, Metadata
from hloserve.models.layers.latent_attention import LatentAttention, LatentConfig

_GLM = {  # its defaults, where they differ
    "first_k_dense_replace": 1,
    "max_position_embeddings": 202752,
    "moe_intermediate_size": 1536,
    "n_group": 1,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "rms_norm_eps": 1e-5,
    "routed_scaling_factor": 1.8,
    "topk_group": 1,
    "v_head_dim": 256,
}


class DeepseekV3Config(LatentConfig):
    max_position_embeddings: Size = 4096
    first_k_dense_replace: Count = 3
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] | None = None
    moe_layer_freq: Literal[1] = 1
    moe_intermediate_size: Size = 2048
    n_routed_experts: Count = 256
    n_shared_experts: Count = 1
    num_experts_per_tok: Size = 8
    n_group: Size = 8
    topk_group: Size = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: Factor = 2.5
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"

    @classmethod
    def given_fields(cls, raw: Mapping[str, Any]) -> dict[str, Any]:
        is_glm = raw["model_type"] == "glm4_moe_lite"
        return (_GLM if is_glm else {}) | super().given_fields(raw)

    def is_dense(self, layer: int) -> bool:
        if self.mlp_layer_types is None:
            return layer < self.first_k_dense_replace
        return self.mlp_layer_types[layer] == "dense"

    def check(self) -> None:
        super().check()
        self.check_layers("mlp_layer_types")
        self.check_at_most("num_experts_per_tok", "n_routed_experts")
        self.check_at_most("topk_group", "n_group")
        if self.n_routed_experts % self.n_group or self.n_routed_experts < 2 * self.n_group:
            raise HloserveError("n_routed_experts must divide into n_group groups of two or more")


def layer(config: DeepseekV3Config, is_dense: bool = False) -> Layer:
    if is_dense:
        return Layer(config, LatentAttention(config), MLP(config))
    shared_size = config.n_shared_experts * config.moe_intermediate_size
    mixture = SigmoidMixture(
        Experts(config, config.n_routed_experts, config.moe_intermediate_size),
        config.num_experts_per_tok,
        normalize=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        epsilon=1e-20,
        groups=(config.topk_group, config.n_group),
        shared=MLP(config, shared_size) if shared_size else None,
    )
    return Layer(config, LatentAttention(config), mixture)


def build(config: DeepseekV3Config) -> Decoder:
    indices = range(config.num_hidden_layers)
    return Decoder(config, [layer(config, config.is_dense(index)) for index in indices])


def rules(config: DeepseekV3Config) -> Rules:
    """The prediction head is saved as one more layer, with copies of the embedding and the head."""
    extra = rf"^layers\.{config.num_hidden_layers}\."
    return {
        extra + "enorm": "mtp.pre_fc_norm_embedding",
        extra + "hnorm": "mtp.pre_fc_norm_hidden",
        extra + "eh_proj": "mtp.fc",
        extra + r"shared_head\.norm": "mtp.norm",
        extra + "(embed_tokens|shared_head)": None,
        extra: "mtp.layers.0.",
        r"gate\.e_score_correction_bias": "expert_bias",
        **config.latent_rules,
    }


def gguf_fields(file: Metadata) -> dict[str, Any]:
    if file.get("expert_gating_func", SIGMOID) != SIGMOID or not file.has("exp_probs_b.bias"):
        raise HloserveError("its experts are routed as DeepSeek-V2's, which is not implemented")
    turned, tenth = file["rope.dimension_count"], file.get("rope.scaling.yarn_log_multiplier")
    strengths = dict.fromkeys(("mscale", "mscale_all_dim"), tenth and 10 * tenth)
    return {
        "partial_rotary_factor": 1,
        "rope_parameters": file.rope() | strengths,
        "q_lora_rank": file.get("attention.q_lora_rank"),
        "kv_lora_rank": file["attention.kv_lora_rank"],
        "qk_rope_head_dim": turned,
        "qk_nope_head_dim": file["attention.key_length_mla"] - turned,
        "v_head_dim": file["attention.value_length_mla"],
        "first_k_dense_replace": file["leading_dense_block_count"],
        "moe_intermediate_size": file["expert_feed_forward_length"],
        "n_routed_experts": file["expert_count"],
        "n_shared_experts": file["expert_shared_count"],
        "num_experts_per_tok": file["expert_used_count"],
        "n_group": file.get("expert_group_count") or 1,
        "topk_group": file.get("expert_group_used_count") or 1,
        "norm_topk_prob": file.get("expert_weights_norm", False),
        "routed_scaling_factor": file.get("expert_weights_scale") or 1,
    }


def gguf_rules(config: DeepseekV3Config) -> Rules:
    return {
        r"attn_(q|kv)_a_norm": r"self_attn.\1_a_layernorm",
        r"attn_(q_[ab])": r"self_attn.\1_proj",
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
        r"attn_([kv]_b)\.weight": r"self_attn.\1_proj",
    }


NAMES = {"deepseek_v3": "DeepseekV3ForCausalLM", "glm4_moe_lite": "Glm4MoeLiteForCausalLM"}
GGUF = Gguf("deepseek2", "deepseek_v3", gguf_fields, gguf_rules)
ARCHITECTURE = Architecture(NAMES, DeepseekV3Config, build, rules, head_layer=layer, gguf=[GGUF])
