"""The decoder that Llama, Qwen2, Qwen3 and Qwen3-MoE share.

Attributes are named as in Hugging Face checkpoints, so a weight's path is its name there. Weights
start as bare shapes: an export traces the model and never loads it.
"""

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from hloserve.hlo_tools.contract import Shard
from hloserve.models import ops
from hloserve.models.batch import Batch
from hloserve.models.config import DecoderConfig
from hloserve.models.flax_nnx import nnx


def _weight(*shape: int) -> nnx.Param:
    return nnx.Param(ShapeDtypeStruct(shape, jnp.float32))


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, shard: Shard, has_bias: bool = False) -> None:
        self.weight = _weight(outputs, inputs)
        self.bias = _weight(outputs) if has_bias else None
        self.shard = shard

    def __call__(self, x: Array) -> Array:
        bias = None if self.bias is None else self.bias.get_value()
        return ops.linear(x, self.weight.get_value(), bias, shard=self.shard)


class Embedding(Linear):
    """A table of tokens. Called as a linear, it is the tied head."""

    def lookup(self, ids: Array) -> Array:
        return ops.embedding(self.weight.get_value(), ids, shard=self.shard)


class RMSNorm(nnx.Module):
    def __init__(self, size: int, config: DecoderConfig) -> None:
        self.weight = _weight(size)
        self.epsilon = config.rms_norm_eps

    def __call__(self, x: Array) -> Array:
        return ops.rms_norm(x, self.weight.get_value(), epsilon=self.epsilon)


class Attention(nnx.Module):
    def __init__(self, config: DecoderConfig, layer: int) -> None:
        kv_heads, self.head_dim = config.kv_shape
        hidden, width = config.hidden_size, config.num_attention_heads * self.head_dim
        self.q_proj = Linear(hidden, width, Shard.COLUMN, config.has_qkv_bias)
        self.k_proj = Linear(hidden, kv_heads * self.head_dim, Shard.COLUMN, config.has_qkv_bias)
        self.v_proj = Linear(hidden, kv_heads * self.head_dim, Shard.COLUMN, config.has_qkv_bias)
        self.o_proj = Linear(width, hidden, Shard.ROW, config.has_output_bias)
        self.q_norm = RMSNorm(self.head_dim, config) if config.has_qk_norm else None
        self.k_norm = RMSNorm(self.head_dim, config) if config.has_qk_norm else None
        self.window = config.window(layer)

    def __call__(self, x: Array, table: Array, pool: Array, batch: Batch) -> tuple[Array, Array]:
        q, k, v = (
            project(x).reshape(x.shape[0], -1, self.head_dim)  # [T, heads, D]
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = ops.rotary(q, table), ops.rotary(k, table)
        x, pool = ops.paged_attention(q, k, v, pool, batch, window=self.window, shard=Shard.HEAD)
        return self.o_proj(x.reshape(x.shape[0], -1)), pool


class MLP(nnx.Module):
    def __init__(self, config: DecoderConfig) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        self.gate_proj = Linear(hidden, inner, Shard.COLUMN, config.mlp_bias)
        self.up_proj = Linear(hidden, inner, Shard.COLUMN, config.mlp_bias)
        self.down_proj = Linear(inner, hidden, Shard.ROW, config.mlp_bias)
        self.activation = config.activation

    def __call__(self, x: Array) -> Array:
        gate, up = self.gate_proj(x), self.up_proj(x)
        return self.down_proj(ops.gated_activation(gate, up, activation=self.activation))


class Experts(nnx.Module):
    def __init__(self, config: DecoderConfig) -> None:
        count, hidden, inner = config.num_experts, config.hidden_size, config.moe_intermediate_size
        self.gate_proj = _weight(count, inner, hidden)
        self.up_proj = _weight(count, inner, hidden)
        self.down_proj = _weight(count, hidden, inner)
        self.top_k, self.normalize = config.num_experts_per_tok, config.norm_topk_prob

    def __call__(self, x: Array, router_logits: Array) -> Array:
        weights = (weight.get_value() for weight in (self.gate_proj, self.up_proj, self.down_proj))
        return ops.experts(
            x,
            router_logits,
            *weights,
            top_k=self.top_k,
            normalize=self.normalize,
            shard=Shard.EXPERT,
        )


class MixtureOfExperts(nnx.Module):
    def __init__(self, config: DecoderConfig) -> None:
        self.gate = Linear(config.hidden_size, config.num_experts, Shard.NONE)
        self.experts = Experts(config)

    def __call__(self, x: Array) -> Array:
        return self.experts(x, self.gate(x))


class Layer(nnx.Module):
    def __init__(self, config: DecoderConfig, layer: int) -> None:
        self.input_layernorm = RMSNorm(config.hidden_size, config)
        self.self_attn = Attention(config, layer)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config)
        self.mlp = MixtureOfExperts(config) if config.has_experts(layer) else MLP(config)

    def __call__(self, x: Array, table: Array, pool: Array, batch: Batch) -> tuple[Array, Array]:
        attended, pool = self.self_attn(self.input_layernorm(x), table, pool, batch)
        x = x + attended
        return x + self.mlp(self.post_attention_layernorm(x)), pool


class Decoder(nnx.Module):
    def __init__(self, config: DecoderConfig) -> None:
        hidden, vocab, is_tied = config.hidden_size, config.vocab_size, config.tie_word_embeddings
        self.config = config
        self.embed_tokens = Embedding(hidden, vocab, Shard.COLUMN)
        self.layers = nnx.List([Layer(config, layer) for layer in range(config.num_hidden_layers)])
        self.norm = RMSNorm(hidden, config)
        self.lm_head = None if is_tied else Linear(hidden, vocab, Shard.COLUMN)

    def __call__(self, batch: Batch, pools: list[Array]) -> tuple[Array, list[Array]]:
        rope = self.config.rope
        frequencies = rope.inverse_frequencies(self.config.kv_shape[1])
        table = ops.rotary_table(batch.input_positions, frequencies, scale=rope.scale)
        x = self.embed_tokens.lookup(batch.input_ids)
        updated = []
        for layer, pool in zip(self.layers, pools, strict=True):
            x, pool = layer(x, table, pool, batch)
            updated.append(pool)
        head = self.embed_tokens if self.lm_head is None else self.lm_head
        return head(self.norm(ops.select_rows(x, batch.logits_indices))), updated
