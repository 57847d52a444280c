"""Tells an embedder or a reranker from a model that generates, and reads its settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hloserve.common.errors import HloserveError
from hloserve.common.text_files import read_json, read_settings, without_nulls
from hloserve.models.architectures import architectures
from hloserve.models.checkpoints.layout import CONFIG_FILE, MODULES_FILE
from hloserve.models.checkpoints.sentence_files import LogitScore, Recipe, read_recipe
from hloserve.models.encoders import FAMILIES, decoders, family_of
from hloserve.models.encoders.family import Body

_CLASSIFIER = "ForSequenceClassification"


class EncoderModel(NamedTuple):
    folder: Path
    body: Body
    recipe: Recipe


def is_encoder(folder: Path) -> bool:
    return (folder / MODULES_FILE).exists() or bool(family_of(read_settings(folder / CONFIG_FILE)))


def read_encoder(folder: Path) -> EncoderModel:
    """It needs no weights, and refuses what is not implemented."""
    settings = read_json(folder / CONFIG_FILE)
    classes = settings.get("architectures")
    name = str(classes[0]) if classes and isinstance(classes, list) else ""
    recipe = read_recipe(folder, name.endswith(_CLASSIFIER))
    try:
        return EncoderModel(folder, _build(settings, name, recipe), recipe)
    except HloserveError as error:
        raise HloserveError(f"{folder / CONFIG_FILE}: {error}") from None


def _build(settings: Mapping[str, Any], name: str, recipe: Recipe) -> Body:
    model_type, family = settings.get("model_type"), family_of(settings)
    for key in ("quantization_config", "auto_map"):
        if settings.get(key):
            raise HloserveError(f"{key} is not implemented for embedders and rerankers")
    if not recipe.stages and len(settings.get("id2label") or "01") != 1:
        raise HloserveError(
            "id2label must have one label, whose logit is the score; use a reranker"
        )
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
