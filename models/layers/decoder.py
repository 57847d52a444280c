"""The stack of pre-norm layers between an embedding and a head."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jax import Array

from hloserve.hlo_tools.contract import Shard
from hloserve.models import ops
from hloserve.models.batch import Batch
from hloserve.models.flax_nnx import nnx
from hloserve.models.layers.basic import Embedding, Linear, RMSNorm
from hloserve.models.layers.config import DecoderConfig


class Layer(nnx.Module):
    def __init__(self, config: DecoderConfig, attention: nnx.Module, mlp: nnx.Module) -> None:
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = attention
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = mlp

    def __call__(self, x: Array, table: Array, pool: Array, batch: Batch) -> tuple[Array, Array]:
        attended, pool = self.self_attn(self.input_layernorm(x), table, pool, batch)
        x = x + attended
        return x + self.mlp(self.post_attention_layernorm(x)), pool


class Decoder(nnx.Module):
    def __init__(self, config: DecoderConfig, layers: Sequence[nnx.Module]) -> None:
        hidden, vocab, is_tied = config.hidden_size, config.vocab_size, config.tie_word_embeddings
        self.config = config
        self.embed_tokens = Embedding(hidden, vocab, Shard.COLUMN)
        self.layers = nnx.List(layers)
        self.norm = RMSNorm(hidden, config.rms_norm_eps)
        self.lm_head = None if is_tied else Linear(hidden, vocab, Shard.COLUMN)

    @property
    def kv_shapes(self) -> list[tuple[int, int]]:
        return [self.config.kv_shape] * len(self.layers)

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


@dataclass(frozen=True)
class Architecture:
    """What a file of `architectures/` offers, under the name `ARCHITECTURE`."""

    names: Mapping[str, str]  # each `model_type` of config.json, with its class in `architectures`
    config: type[DecoderConfig]
    build: Callable[[Any], Decoder]  # takes that config
