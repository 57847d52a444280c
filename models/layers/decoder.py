"""The stack of layers between an embedding and a head."""

from collections.abc import Sequence
from typing import Any

from jax import Array

from hloserve.hlo_tools.contract import Result, Shard
from hloserve.hlo_tools.reference_attention import capped
from hloserve.models import ops
from hloserve.models.batch import Batch
from hloserve.models.caches import Cache
from hloserve.models.flax_nnx import nnx
from hloserve.models.layers.basic import Embedding, Linear, scaled
from hloserve.models.layers.config import DecoderConfig
from hloserve.models.layers.context import Context
from hloserve.models.layers.prediction import PredictionHead


class Layer(nnx.Module):
    """A norm before each branch. `mixer` is where tokens meet, and lists its `caches`."""

    def __init__(
        self, config: DecoderConfig, mixer: Any, mlp: Any, branch_scale: float = 1
    ) -> None:
        self.input_layernorm = config.norm()
        self.self_attn = mixer
        self.post_attention_layernorm = config.norm()
        self.mlp = mlp
        self.branch_scale = branch_scale

    def __call__(self, x: Array, context: Context) -> Array:
        x = x + scaled(self.self_attn(self.input_layernorm(x), context), self.branch_scale)
        return x + scaled(self.mlp(self.post_attention_layernorm(x)), self.branch_scale)


class SandwichLayer(Layer):
    """A norm after each branch too."""

    def __init__(self, config: DecoderConfig, mixer: Any, mlp: Any) -> None:
        super().__init__(config, mixer, mlp)
        self.pre_feedforward_layernorm = config.norm()
        self.post_feedforward_layernorm = config.norm()

    def __call__(self, x: Array, context: Context) -> Array:
        x = x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), context))
        return x + self.post_feedforward_layernorm(self.feed_forward(x))

    def feed_forward(self, x: Array) -> Array:
        return self.mlp(self.pre_feedforward_layernorm(x))


class Decoder(nnx.Module):
    def __init__(
        self,
        config: DecoderConfig,
        layers: Sequence[Layer],
        *,
        embedding_scale: float = 1,
        logit_scale: float = 1,
        soft_cap: float | None = None,
        rope_sections: tuple[int, ...] = (),  # the frequencies of each axis, if images have three
    ) -> None:
        hidden, vocab, is_tied = config.hidden_size, config.vocab_size, config.tie_word_embeddings
        self.config, self.rope_sections = config, rope_sections
        self.embed_tokens = Embedding(hidden, vocab, Shard.COLUMN)
        self.layers = nnx.List(layers)
        self.norm = config.norm()
        self.lm_head = None if is_tied else Linear(hidden, vocab, Shard.COLUMN)
        self.mtp: PredictionHead | None = nnx.data(None)
        self.embedding_scale, self.logit_scale = embedding_scale, logit_scale
        self.soft_cap = soft_cap or 0

    @property
    def kv_shapes(self) -> list[Cache]:
        return [cache for layer in self.layers for cache in layer.self_attn.caches]

    @property
    def is_mutual(self) -> bool:
        return any(getattr(layer.self_attn, "is_mutual", False) for layer in self.layers)

    def __call__(self, batch: Batch, pools: list[Any]) -> tuple[Any, list[Any]]:
        context = Context(batch, pools, self.rope_sections)
        # Saved KV is found by the program's bytes, so the order of these ops must stay.
        context.table(self.config.rope, self.config.kv_shape[1])
        x = self.embed(context)
        for depth, layer in enumerate(self.layers, start=1):
            x = context.with_features(layer(x, context), depth)
        if self.mtp is not None:
            return self._outputs(self.norm(x), batch), context.pools
        return self.logits(self.norm(ops.select_rows(x, batch.logits_indices))), context.pools

    def hidden(self, batch: Batch) -> Array:
        """The last states of an encoder's whole requests."""
        context = Context(batch, [])
        x = self.embed(context)
        for layer in self.layers:
            x = layer(x, context)
        return self.norm(x)

    def draft(self, batch: Batch, pools: list[Any]) -> tuple[Any, list[Any]]:
        """The step of the prediction head. Its `input_embeds` are either step's `hidden`."""
        assert self.mtp is not None and batch.input_embeds is not None
        context = Context(batch, pools)
        hidden = self.mtp(self.embed(context), batch.input_embeds, context)
        return self._outputs(hidden, batch), context.pools

    def embed(self, context: Context) -> Array:
        x = scaled(self.embed_tokens.lookup(context.batch.input_ids), self.embedding_scale)
        return context.with_features(x, 0)

    def logits(self, x: Array) -> Array:
        head = self.embed_tokens if self.lm_head is None else self.lm_head
        return capped(scaled(head(x), self.logit_scale), self.soft_cap)

    def _outputs(self, hidden: Array, batch: Batch) -> dict[Result, Array]:
        logits = self.logits(ops.select_rows(hidden, batch.logits_indices))
        return {Result.LOGITS: logits, Result.HIDDEN: hidden}
