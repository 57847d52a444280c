"""A decoder's layers as an encoder, with attention that keeps no KV."""

from collections.abc import Mapping
from typing import Any

from hloserve.common.errors import HloserveError
from hloserve.models.architectures import architectures
from hloserve.models.encoders.family import Body
from hloserve.models.layers.attention import Attention
from hloserve.models.layers.two_ropes import TwoRopeConfig

_BOTH_WAYS = "use_bidirectional_attention"


def build(settings: Mapping[str, Any], has_head: bool) -> Body:
    model_type = settings["model_type"]
    architecture, fields = architectures()[model_type], dict(settings)
    looks_ahead = issubclass(architecture.config, TwoRopeConfig) and fields.get(_BOTH_WAYS) is True
    if looks_ahead:
        del fields[_BOTH_WAYS]
    config = architecture.config.from_json(fields)
    rules = dict(architecture.rules(config))
    if not has_head:
        config = config.model_copy(update={"tie_word_embeddings": True})
        rules[r"^lm_head\."] = None
    model = architecture.build(config)
    for attention in (layer.self_attn for layer in model.layers):
        is_plain = type(attention) is Attention and attention.sinks is None
        if not is_plain or attention.soft_cap or config.rope.short_context:
            raise HloserveError(
                f"embedding and scoring are not implemented for the attention of {model_type}; "
                "use another model"
            )
        attention.is_causal = not looks_ahead
        if looks_ahead and attention.window:  # half of it on each side
            attention.window = attention.window // 2 + 1
    return Body(model, config.max_model_len, rules, has_head and config.tie_word_embeddings)
