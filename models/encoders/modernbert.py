"""ModernBERT: rotary positions, a gated MLP, and windows in most layers."""

from collections.abc import Mapping
from typing import Any, Literal

from jax import Array
from pydantic import Field

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import Shard
from hloserve.models import ops
from hloserve.models.batch import Batch
from hloserve.models.encoders.family import Body, EncoderConfig, Family
from hloserve.models.flax_nnx import nnx
from hloserve.models.layers.architecture import Rules, split_rows
from hloserve.models.layers.basic import Activation, Embedding, LayerNorm, Linear, op_activation
from hloserve.models.layers.context import Context
from hloserve.models.layers.fields import Depth, Factor, Size, validated
from hloserve.models.layers.rope import Rope, read_rope, section_of

FULL, SLIDING = "full_attention", "sliding_attention"


class ModernBertConfig(EncoderConfig):
    vocab_size: Size = 50368
    intermediate_size: Size = 1152
    num_hidden_layers: Depth = 22
    max_position_embeddings: Size = 8192
    hidden_activation: Activation = "gelu"
    norm_eps: float = Field(1e-5, ge=0)
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    local_attention: Size = 128  # both sides together
    sliding_window: Size | None = None  # one side; it wins
    global_attn_every_n_layers: Size = 3
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None
    global_rope_theta: Factor = 160_000
    local_rope_theta: Factor = 10_000
    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_bias: bool = False
    classifier_activation: Activation = "gelu"

    def norm(self) -> LayerNorm:
        return LayerNorm(self.hidden_size, self.norm_eps, self.norm_bias)

    def layer_type(self, index: int) -> str:
        if self.layer_types is None:
            return SLIDING if index % self.global_attn_every_n_layers else FULL
        if len(self.layer_types) != self.num_hidden_layers:
            raise HloserveError("layer_types needs one entry for each of num_hidden_layers")
        return self.layer_types[index]


class ModernBertLayer(nnx.Module):
    def __init__(self, config: ModernBertConfig, index: int, ropes: Mapping[str, Rope]) -> None:
        hidden, inner, kind = config.hidden_size, config.intermediate_size, config.layer_type(index)
        self.attn_norm = config.norm() if index else None
        self.query, self.key, self.value = (
            Linear(hidden, hidden, Shard.COLUMN, config.attention_bias) for _ in range(3)
        )
        self.merge = Linear(hidden, hidden, Shard.ROW, config.attention_bias)
        self.mlp_norm = config.norm()
        self.gate, self.up = (
            Linear(hidden, inner, Shard.COLUMN, config.mlp_bias) for _ in range(2)
        )
        self.down = Linear(inner, hidden, Shard.ROW, config.mlp_bias)
        self.head_dim, self.activation = config.head_dim, op_activation(config.hidden_activation)
        self.rope = ropes[kind]
        reach = config.sliding_window or config.local_attention // 2
        self.window = reach + 1 if kind == SLIDING else 0

    def __call__(self, x: Array, context: Context) -> Array:
        normed = x if self.attn_norm is None else self.attn_norm(x)
        q, k, v = (
            project(normed).reshape(x.shape[0], -1, self.head_dim)
            for project in (self.query, self.key, self.value)
        )
        q, k = (ops.rotary(each, context.table(self.rope, self.head_dim)) for each in (q, k))
        mixed = ops.self_attention(q, k, v, context.batch, window=self.window)
        x = x + self.merge(mixed.reshape(x.shape))
        normed = self.mlp_norm(x)
        gated = ops.gated_activation(self.gate(normed), self.up(normed), activation=self.activation)
        return x + self.down(gated)


class ModernBert(nnx.Module):
    def __init__(
        self, config: ModernBertConfig, ropes: Mapping[str, Rope], classifies: bool
    ) -> None:
        hidden, indices = config.hidden_size, range(config.num_hidden_layers)
        self.tok_embeddings = Embedding(hidden, config.vocab_size, Shard.COLUMN)
        self.norm, self.final_norm = config.norm(), config.norm()
        self.layers = nnx.List([ModernBertLayer(config, index, ropes) for index in indices])
        if classifies:
            self.head_dense = Linear(hidden, hidden, Shard.NONE, config.classifier_bias)
            self.head_norm = config.norm()
            self.classifier = Linear(hidden, 1, Shard.NONE, has_bias=True)
        self.pooling = "first" if config.classifier_pooling == "cls" else "mean"
        self.activation = op_activation(config.classifier_activation)

    def hidden(self, batch: Batch) -> Array:
        x, context = self.norm(self.tok_embeddings.lookup(batch.input_ids)), Context(batch, [])
        for layer in self.layers:
            x = layer(x, context)
        return self.final_norm(x)

    def classify(self, hidden: Array, batch: Batch) -> Array:
        x = self.head_dense(ops.pool_rows(hidden, batch, mode=self.pooling))
        return self.classifier(self.head_norm(ops.activate(x, activation=self.activation)))


def build(settings: Mapping[str, Any], classifies: bool) -> Body:
    config = validated(ModernBertConfig, settings)
    sections, ropes = section_of(settings, "rope_parameters"), {}
    for kind, theta in ((FULL, config.global_rope_theta), (SLIDING, config.local_rope_theta)):
        own = {"rope_parameters": section_of(sections, kind)}
        own["rope_scaling"] = section_of(settings, "rope_scaling")
        ropes[kind] = read_rope(own, config.max_position_embeddings, theta)
        ropes[kind].check(config.head_dim)
    rules: Rules = {
        r"^embeddings\.": "",
        r"^decoder\.": None,
        r"^head\.": "head_" if classifies else None,
        r"attn\.Wqkv": split_rows(dict.fromkeys(("query", "key", "value"), config.hidden_size)),
        r"attn\.Wo": "merge",
        r"mlp\.Wi": split_rows(dict.fromkeys(("gate", "up"), config.intermediate_size)),
        r"mlp\.Wo": "down",
    }
    return Body(ModernBert(config, ropes, classifies), config.max_position_embeddings, rules)


FAMILY = Family({"modernbert": "ModernBert"}, build)
