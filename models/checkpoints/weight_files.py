"""Finds the safetensors files of a checkpoint's folder, and lists their tensors."""

import re
from pathlib import Path

from hloserve.common.errors import HloserveError
from hloserve.common.text_files import read_json
from hloserve.models.checkpoints.layout import INDEX_FILE, SINGLE_FILE
from hloserve.models.checkpoints.tensors import FileTensor, read_tensors


def shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise HloserveError(f"{index} has no weight_map; download it again")
    for name in weight_map.values():
        if not isinstance(name, str) or not re.fullmatch(r"[^/\\\0]+\.safetensors", name):
            raise HloserveError(
                f"{index} names the shard {name!r}; it must be a .safetensors file in that folder"
            )
    return sorted(set(weight_map.values()))


def no_weights_error(model: str, file_names: list[str]) -> HloserveError:
    """Says why a checkpoint with these files has no weights to load."""
    by_suffix = {Path(name).suffix: name for name in file_names if name != "training_args.bin"}
    if name := by_suffix.get(".safetensors"):
        return HloserveError(
            f"{model} has {name} but neither {SINGLE_FILE} nor {INDEX_FILE}; download the index, "
            "or merge an adapter into its base model"
        )
    if name := by_suffix.get(".bin") or by_suffix.get(".pth") or by_suffix.get(".pt"):
        return HloserveError(
            f"{model} has only pickled weights ({name}), which can run code when loaded; convert "
            "them to safetensors with transformers' save_pretrained"
        )
    return HloserveError(f"{model} has no {SINGLE_FILE} or {INDEX_FILE}; download the weights")


def folder_tensors(folder: Path) -> dict[str, FileTensor]:
    tensors: dict[str, FileTensor] = {}
    for path in _weight_files(folder):
        for name, tensor in read_tensors(path).items():
            if tensors.setdefault(name, tensor) is not tensor:
                raise HloserveError(f"{folder} holds {name} twice; download its shards again")
    return tensors


def _weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if not (folder / INDEX_FILE).exists():
        raise no_weights_error(str(folder), sorted(path.name for path in folder.iterdir()))
    names = shard_names(folder / INDEX_FILE)
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise HloserveError(
            f"{folder} lacks {len(missing)} of its {len(names)} shards, starting with "
            f"{missing[0]}; finish the download"
        )
    return [folder / name for name in names]
