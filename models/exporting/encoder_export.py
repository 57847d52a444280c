"""Turns the checkpoint of an embedder or a reranker into a bundle."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import DEFAULT_BLOCK_SIZE, Result
from hloserve.models import ops
from hloserve.models.batch import Batch
from hloserve.models.checkpoints.checkpoint import HEAD, Checkpoint
from hloserve.models.checkpoints.encoder_model import EncoderModel
from hloserve.models.checkpoints.sentence_files import Dense, LogitScore, Pooling, Recipe
from hloserve.models.checkpoints.text_side import read_text_files
from hloserve.models.checkpoints.weight_files import folder_tensors
from hloserve.models.exporting.bundle import write_bundle
from hloserve.models.exporting.program import trace_program
from hloserve.models.exporting.quantizing import Quantizer
from hloserve.models.exporting.weight_tree import WeightTree
from hloserve.models.layers.architecture import Rules

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "Identity": lambda x: x,
    "Sigmoid": jax.nn.sigmoid,
    "Tanh": jnp.tanh,
    "ReLU": jax.nn.relu,
    "GELU": functools.partial(ops.activate, activation="gelu"),
}


def convert_encoder(
    model: EncoderModel, folder: Path, quantizer: Quantizer | None, borrows: bool
) -> None:
    """Fills an empty `folder`."""
    source, body, recipe = model
    texts, tree = read_text_files(source) | recipe.encoding.as_file(), WeightTree(body.model)
    checkpoint = _checkpoint(source, body.rules)
    if body.ties_head and not checkpoint.tie_head():
        raise HloserveError(
            f"{source} has tie_word_embeddings, but its {HEAD} differs from the embedding; set "
            "that to false, or remove the tensor"
        )
    tensors = checkpoint.take(tree.shapes)
    if quantizer:
        tensors = quantizer.apply(body.model, tensors)
    for path, stage in recipe.stages.items():
        if isinstance(stage, Dense):
            shapes = {f"{path}.weight": (stage.out_features, stage.in_features)}
            biases = {f"{path}.bias": (stage.out_features,)} if stage.bias else {}
            tensors |= _checkpoint(source / path, {"^linear": path}).take({**shapes, **biases})

    def step(weights: Mapping[str, Any], batch: Batch, _: list[Any]) -> tuple[Any, list[Any]]:
        return _outputs(tree.with_leaves(dict(weights)), recipe, weights, batch), []

    length = min(body.max_model_len, recipe.max_length or body.max_model_len)
    program = trace_program(
        step, tensors, (), DEFAULT_BLOCK_SIZE, body.max_model_len, default_model_len=length
    )
    write_bundle(folder, program, tensors, texts, borrows=borrows)


def _checkpoint(folder: Path, rules: Rules) -> Checkpoint:
    return Checkpoint(folder, folder_tensors(folder).items(), [rules])


def _outputs(
    model: Any, recipe: Recipe, weights: Mapping[str, Any], batch: Batch
) -> dict[Result, Array]:
    x, finish = model.hidden(batch), _ACTIVATIONS[recipe.score_activation]
    if not recipe.stages:
        return {Result.SCORE: finish(model.classify(x, batch))}
    for path, stage in recipe.stages.items():
        if isinstance(stage, LogitScore):
            logits = model.logits(ops.pool_rows(x, batch, mode="last"))
            yes, no = stage.true_token_id, stage.false_token_id
            if max(yes, no or 0) >= logits.shape[1]:
                raise HloserveError(f"{path} names a token that the model lacks; restore it")
            score = logits[:, yes : yes + 1] - (0 if no is None else logits[:, no : no + 1])
            return {Result.SCORE: finish(score)}
        if isinstance(stage, Pooling):
            x = jnp.concatenate([ops.pool_rows(x, batch, mode=mode) for mode in stage.modes()], 1)
        elif isinstance(stage, Dense):
            x = ops.linear(x, weights[f"{path}.weight"], weights.get(f"{path}.bias"))
            x = _ACTIVATIONS[stage.activation_function](x)
        else:
            x /= jnp.maximum(jnp.sqrt((x * x).sum(axis=1, keepdims=True)), 1e-12)
    return {Result.EMBEDDING: x}
