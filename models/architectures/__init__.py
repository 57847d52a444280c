"""One file for each family of models. Nothing else in the tree knows their names."""

import functools
import importlib
import pkgutil
from pathlib import Path
from typing import Any

from hloserve.common.errors import HloserveError
from hloserve.common.text_files import read_json
from hloserve.models.layers.architecture import Architecture, Rules
from hloserve.models.layers.config import DecoderConfig
from hloserve.models.layers.decoder import Decoder
from hloserve.models.layers.prediction import PredictionHead
from hloserve.models.layers.rope import section_of


@functools.cache
def architectures() -> dict[str, Architecture]:
    """Those of this folder's files, by `model_type`."""
    files = (
        importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)
    )
    return {name: file.ARCHITECTURE for file in files for name in file.ARCHITECTURE.names}


def read_config(path: Path) -> DecoderConfig:
    """Reads config.json as its architecture does, refusing what is not implemented."""
    raw = read_json(path)
    try:
        fields = _text_fields(raw)
        return architectures()[fields["model_type"]].config.from_json(fields)
    except HloserveError as error:
        raise HloserveError(f"{path}: {error}") from None


def build_model(config: DecoderConfig, with_head: bool = False) -> Decoder:
    """`with_head` adds the multi-token prediction head, if the architecture has one."""
    architecture = architectures()[config.model_type]
    model = architecture.build(config)
    if with_head and architecture.head_layer:
        model.mtp = PredictionHead(config, architecture.head_layer(config))
    return model


def stored_rules(config: DecoderConfig) -> Rules:
    return architectures()[config.model_type].rules(config)


def _text_fields(raw: dict[str, Any]) -> dict[str, Any]:
    """The settings of the text model, whose `model_type` is known."""
    model_type, classes = raw.get("model_type"), raw.get("architectures")
    wrappers = {name: w for each in architectures().values() for name, w in each.wrappers.items()}
    known = {name: each.names[name] for name, each in architectures().items()}
    known |= {name: wrapper.class_name for name, wrapper in wrappers.items()}
    if (
        not isinstance(model_type, str)
        or model_type not in known
        or (classes and classes != [known[model_type]])
    ):
        raise HloserveError(
            f"model_type {model_type!r} with architectures {classes!r} is not supported; write "
            "it with hloserve.models.export (docs/own-model.md), or use a language model of type\n"
            + ", ".join(sorted(known))
        )
    if (wrapper := wrappers.get(model_type)) is None:
        return raw
    text = {"model_type": wrapper.text_type}
    text |= raw["text_config"] if section_of(raw, "text_config") else {}
    if text["model_type"] not in list(architectures()[wrapper.text_type].names):
        raise HloserveError(
            f"the text_config of {model_type} has model_type {text['model_type']!r}, "
            "which is not supported"
        )
    # A head that is saved, and differs, is used in any case.
    ties = {
        each.get("tie_word_embeddings")
        for each in (raw, text)
        if isinstance(each.get("tie_word_embeddings"), bool)
    }
    return text | {"tie_word_embeddings": any(ties) if ties else wrapper.tie_word_embeddings}
