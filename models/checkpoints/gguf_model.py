"""Finds the config and the weights of the model in a GGUF file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hloserve.common.errors import HloserveError
from hloserve.models.architectures import architectures
from hloserve.models.checkpoints.checkpoint import Checkpoint
from hloserve.models.checkpoints.gguf_file import GgufFile, read_gguf
from hloserve.models.checkpoints.gguf_text import text_files
from hloserve.models.checkpoints.tensors import values_of, weight_shape
from hloserve.models.layers.architecture import Gguf
from hloserve.models.layers.config import DecoderConfig
from hloserve.models.layers.gguf_keys import USUAL_NAMES, Metadata


def read_model(path: Path) -> tuple[DecoderConfig, Checkpoint, dict[str, str]]:
    """Also returns the text files that a bundle takes along."""
    file = read_gguf(path)
    with explained(path):
        family = _family(file)
        prefix = f"{family.name}."
        metadata = metadata_of(file, prefix)
        fields = {**metadata.usual_fields(), **family.fields(metadata)}
        for key, value in metadata.unread().items():
            raise HloserveError(f"{prefix}{key} is {value!r:.80}, which is not implemented")
        kind = architectures()[family.model_type].config
        config = kind.from_json(fields | {"model_type": family.model_type})
        texts = text_files(file.keys, config.vocab_size, family.strips_after_controls)
        drafting = range(len(metadata.layers), metadata["block_count"])
        rules = {rf"^blk\.{i}\.": None for i in drafting}, family.rules(config), USUAL_NAMES
    return config, Checkpoint(path, file.tensors.items(), rules, "metadata"), texts


def metadata_of(file: GgufFile, prefix: str) -> Metadata:
    return Metadata(
        {k.removeprefix(prefix): v for k, v in file.keys.items() if k.startswith(prefix)},
        {name: weight_shape(tensor) for name, tensor in file.tensors.items()},
        lambda name: values_of(file.tensors[name]),
    )


def _family(file: GgufFile) -> Gguf:
    name, kind = file.keys.get("general.architecture"), file.keys.get("general.type", "model")
    if kind != "model":
        raise HloserveError(f"its general.type is {kind!r:.80}; give the file of the model itself")
    known = [family for each in architectures().values() for family in each.gguf]
    for family in sorted(known, key=lambda family: family.needs is None):
        if family.name == name and (not family.needs or file.keys.get(f"{name}.{family.needs}")):
            return family
    raise HloserveError(
        f"its architecture {name!r:.80} is not supported in GGUF; use a file of "
        f"{', '.join(sorted({family.name for family in known}))}, or a safetensors checkpoint"
    )


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except HloserveError as error:
        raise HloserveError(f"{path}: {error}") from None
    except KeyError as error:
        raise HloserveError(f"{path} lacks {error!s:.80}; convert the model again") from error
    except (ArithmeticError, IndexError, TypeError, ValueError) as error:
        raise HloserveError(
            f"{path} has a key of the wrong type or size ({error!s:.200}); convert the model again"
        ) from error
