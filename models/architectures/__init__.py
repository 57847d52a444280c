"""One file for each family of models. Nothing else in the tree knows their names."""

import functools
import importlib
import pkgutil
from pathlib import Path

from hloserve.common.errors import HloserveError
from hloserve.common.text_files import read_json
from hloserve.models.layers.config import DecoderConfig
from hloserve.models.layers.decoder import Architecture, Decoder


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
        architecture = _find(raw.get("model_type"), raw.get("architectures"))
        for name in ("quantization_config", "quantization", "compression_config"):
            if raw.get(name):
                raise HloserveError(
                    f"the checkpoint is already quantised (it has {name}); use the original bf16 "
                    "or f16 checkpoint, with --quantization=int8 or int4 to make it small"
                )
        return architecture.config.from_json(raw)
    except HloserveError as error:
        raise HloserveError(f"{path}: {error}") from None


def build_model(config: DecoderConfig) -> Decoder:
    return architectures()[config.model_type].build(config)


def _find(model_type: object, classes: object) -> Architecture:
    known = {name: each.names[name] for name, each in architectures().items()}
    if (
        not isinstance(model_type, str)
        or model_type not in known
        or (classes and classes != [known[model_type]])
    ):
        raise HloserveError(
            f"model_type {model_type!r} with architectures {classes!r} is not supported; use one "
            f"of {', '.join(known.values())}, or write the model with hloserve.models.export "
            "(docs/own-model.md)"
        )
    return architectures()[model_type]
