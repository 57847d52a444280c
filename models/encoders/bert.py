"""BERT, RoBERTa and XLM-RoBERTa: learned positions, and a norm after each residual addition."""

from collections.abc import Mapping
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array
from pydantic import Field

from hloserve.hlo_tools.contract import Shard
from hloserve.models import ops
from hloserve.models.batch import Batch
from hloserve.models.encoders.family import Body, EncoderConfig, Family
from hloserve.models.flax_nnx import nnx
from hloserve.models.layers.architecture import Rules
from hloserve.models.layers.basic import Activation, Embedding, LayerNorm, Linear, op_activation
from hloserve.models.layers.fields import Depth, Size, validated


class BertConfig(EncoderConfig):
    vocab_size: Size = 30522
    intermediate_size: Size = 3072
    num_hidden_layers: Depth = 12
    max_position_embeddings: Size = 512
    type_vocab_size: Size = 2
    hidden_act: Activation = "gelu"
    layer_norm_eps: float = Field(1e-12, ge=0)
    position_embedding_type: Literal["absolute"] = "absolute"
    pad_token_id: int = Field(1, ge=0)

    @property
    def first_position(self) -> int:
        """RoBERTa counts from just past its padding token."""
        return 0 if self.model_type == "bert" else self.pad_token_id + 1


class BertLayer(nnx.Module):
    def __init__(self, config: BertConfig) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        self.query, self.key, self.value = (
            Linear(hidden, hidden, Shard.COLUMN, has_bias=True) for _ in range(3)
        )
        self.merge = Linear(hidden, hidden, Shard.ROW, has_bias=True)
        self.up = Linear(hidden, inner, Shard.COLUMN, has_bias=True)
        self.down = Linear(inner, hidden, Shard.ROW, has_bias=True)
        self.merge_norm, self.down_norm = (
            LayerNorm(hidden, config.layer_norm_eps) for _ in range(2)
        )
        self.head_dim, self.activation = config.head_dim, op_activation(config.hidden_act)

    def __call__(self, x: Array, batch: Batch) -> Array:
        q, k, v = (
            project(x).reshape(x.shape[0], -1, self.head_dim)
            for project in (self.query, self.key, self.value)
        )
        x = self.merge_norm(x + self.merge(ops.self_attention(q, k, v, batch).reshape(x.shape)))
        return self.down_norm(x + self.down(ops.activate(self.up(x), activation=self.activation)))


class Bert(nnx.Module):
    def __init__(self, config: BertConfig, classifies: bool) -> None:
        hidden = config.hidden_size
        self.word_embeddings = Embedding(hidden, config.vocab_size, Shard.COLUMN)
        self.position_embeddings = Embedding(hidden, config.max_position_embeddings, Shard.NONE)
        self.token_type_embeddings = Embedding(hidden, config.type_vocab_size, Shard.NONE)
        self.LayerNorm = LayerNorm(hidden, config.layer_norm_eps)
        self.layer = nnx.List([BertLayer(config) for _ in range(config.num_hidden_layers)])
        if classifies:
            self.pooler = Linear(hidden, hidden, Shard.NONE, has_bias=True)
            self.classifier = Linear(hidden, 1, Shard.NONE, has_bias=True)
        self.first_position = config.first_position
        self.has_types = config.model_type == "bert" and config.type_vocab_size > 1

    def hidden(self, batch: Batch) -> Array:
        assert batch.token_type_ids is not None
        x = self.word_embeddings.lookup(batch.input_ids)
        x += self.token_type_embeddings.lookup(batch.token_type_ids * int(self.has_types))
        x += self.position_embeddings.lookup(batch.input_positions + self.first_position)
        x = self.LayerNorm(x)
        for layer in self.layer:
            x = layer(x, batch)
        return x

    def classify(self, hidden: Array, batch: Batch) -> Array:
        return self.classifier(jnp.tanh(self.pooler(ops.pool_rows(hidden, batch, mode="first"))))


_RULES: Rules = {
    r"^((bert|roberta)\.)?(embeddings\.|encoder\.)?": "",
    r"^(position_ids|token_type_ids)$|^(cls|lm_head)\.": None,
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"attention\.self\.": "",
    r"attention\.output\.dense": "merge",
    r"attention\.output\.LayerNorm": "merge_norm",
    r"intermediate\.dense": "up",
    r"output\.dense": "down",
    r"output\.LayerNorm": "down_norm",
}


def build(settings: Mapping[str, Any], classifies: bool) -> Body:
    config, rules = validated(BertConfig, settings), dict(_RULES)
    if not classifies:
        rules[r"^pooler\."] = None
    elif config.model_type == "bert":
        rules[r"^pooler\.dense"] = "pooler"
    else:
        rules |= {r"^pooler\.": None, r"^classifier\.dense": "pooler", r"\.out_proj": ""}
    length = config.max_position_embeddings - config.first_position
    return Body(Bert(config, classifies), length, rules)


FAMILY = Family({"bert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta"}, build)
