"""Turns the checkpoint of an embedder or a reranker into a bundle."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from hloserve.common.errors import HloserveError
from hloserve.common.text_files import read_json, without_nulls
from hloserve.hlo_tools.contract import DEFAULT_BLOCK_SIZE, Result
from hloserve.models import ops
from hloserve.models.architectures import architectures
from hloserve.models.batch import Batch
from hloserve.models.checkpoints.checkpoint import Checkpoint, folder_tensors
from hloserve.models.checkpoints.layout import CONFIG_FILE
from hloserve.models.checkpoints.sentence_files import (
    Dense,
    LogitScore,
    Pooling,
    Recipe,
    read_recipe,
)
from hloserve.models.checkpoints.tensors import FileTensor
from hloserve.models.checkpoints.text_side import read_text_files
from hloserve.models.encoders import FAMILIES, decoders, family_of
from hloserve.models.encoders.family import Body
from hloserve.models.exporting.bundle import write_bundle
from hloserve.models.exporting.program import trace_program
from hloserve.models.exporting.weight_tree import WeightTree

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "Identity": lambda x: x,
    "Sigmoid": jax.nn.sigmoid,
    "Tanh": jnp.tanh,
    "ReLU": jax.nn.relu,
    "GELU": functools.partial(ops.activate, activation="gelu"),
}
_CLASSIFIER = "ForSequenceClassification"


def convert_encoder(source: Path, folder: Path) -> None:
    """Fills an empty `folder`."""
    settings = read_json(source / CONFIG_FILE)
    classes = settings.get("architectures")
    name = str(classes[0]) if classes and isinstance(classes, list) else ""
    recipe = read_recipe(source, name.endswith(_CLASSIFIER))
    try:
        body = _build(settings, name, recipe)
    except HloserveError as error:
        raise HloserveError(f"{source / CONFIG_FILE}: {error}") from None
    texts, tree = read_text_files(source) | recipe.encoding.as_file(), WeightTree(body.model)
    tensors = _take(source, body.rules, {name: leaf.shape for name, leaf in tree.leaves.items()})
    for path, stage in recipe.stages.items():
        if isinstance(stage, Dense):
            shapes = {f"{path}.weight": (stage.out_features, stage.in_features)}
            biases = {f"{path}.bias": (stage.out_features,)} if stage.bias else {}
            tensors |= _take(source / path, {"^linear": path}, {**shapes, **biases})

    def step(weights: Mapping[str, Any], batch: Batch, _: list[Any]) -> tuple[Any, list[Any]]:
        return _outputs(tree.with_leaves(dict(weights)), recipe, weights, batch), []

    length = min(body.max_model_len, recipe.max_length or body.max_model_len)
    program = trace_program(
        step, tensors, (), DEFAULT_BLOCK_SIZE, body.max_model_len, default_model_len=length
    )
    write_bundle(folder, program, tensors, texts)


def _build(settings: Mapping[str, Any], name: str, recipe: Recipe) -> Body:
    model_type, family = settings.get("model_type"), family_of(settings)
    for key in ("quantization_config", "auto_map"):
        if settings.get(key):
            raise HloserveError(f"{key} is not implemented for embedders and rerankers")
    if not recipe.stages and len(settings.get("id2label") or "01") != 1:
        raise HloserveError("id2label must have one label, whose logit is the score; use a reranker")
    reads_logits = any(isinstance(stage, LogitScore) for stage in recipe.stages.values())
    if family and not reads_logits:
        start = family.classes[str(model_type)]
        if name.removeprefix(start) in ("", "Model", "ForMaskedLM", "ForPreTraining", _CLASSIFIER):
            return family.build(without_nulls(settings), not recipe.stages)
    elif str(model_type) in architectures() and recipe.stages:
        return decoders.build(settings, reads_logits)
    raise HloserveError(
        f"model_type {model_type!r} as {name or 'a bare model'} is not supported for embedding or "
        f"scoring; use one of type {', '.join(FAMILIES)}, or a decoder with Pooling or LogitScore"
    )


def _take(folder: Path, rules: Any, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, FileTensor]:
    return Checkpoint(folder, folder_tensors(folder).items(), [rules]).take(shapes)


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
            x = jnp.concatenate([ops.pool_rows(x, batch, mode=mode) for mode in stage.modes], 1)
        elif isinstance(stage, Dense):
            x = ops.linear(x, weights[f"{path}.weight"], weights.get(f"{path}.bias"))
            x = _ACTIVATIONS[stage.activation_function](x)
        else:
            x /= jnp.maximum(jnp.sqrt((x * x).sum(axis=1, keepdims=True)), 1e-12)
    return {Result.EMBEDDING: x}
