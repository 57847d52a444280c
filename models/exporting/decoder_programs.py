"""Traces a decoder's step, and that of its prediction head."""

from collections.abc import Mapping
from pathlib import Path

from hloserve.hlo_tools.contract import DRAFT_FILE, Role
from hloserve.models.checkpoints.tensors import Tensor
from hloserve.models.exporting.program import trace_program
from hloserve.models.exporting.weight_tree import WeightTree
from hloserve.models.layers.decoder import Decoder

_HEAD, _SHARED = "mtp.", ("embed_tokens.", "lm_head.")


def trace_decoder(
    model: Decoder,
    tensors: Mapping[str, Tensor],
    block_size: int,
    folder: Path,
    feature_size: int = 0,
) -> bytes:
    """Returns the step. The head's program, if there is one, is written to `folder`.

    With a `feature_size`, the step reads images.
    """
    tree, config = WeightTree(model), model.config
    if model.mtp is not None:
        draft = trace_program(
            lambda weights, batch, pools: tree.with_leaves(tree.leaves | weights).draft(
                batch, pools
            ),
            {
                name: tensor
                for name, tensor in tensors.items()
                if name.startswith((_HEAD, *_SHARED))
            },
            model.mtp.layers[0].self_attn.caches,
            block_size,
            config.max_model_len,
            embeds_size=config.hidden_size,
        )
        (folder / DRAFT_FILE).write_bytes(draft)
    return trace_program(
        lambda weights, batch, pools: tree.with_leaves(tree.leaves | weights)(batch, pools),
        {name: tensor for name, tensor in tensors.items() if not name.startswith(_HEAD)},
        model.kv_shapes,
        block_size,
        config.max_model_len,
        default_model_len=config.rope.short_context,
        embeds_size=feature_size,
        image_roles=[Role.EMBEDS_MASK, *[Role.ROPE_POSITIONS] * bool(model.rope_sections)],
    )
