"""Adapters for a checkpoint, and copies of a model that have only its first layers."""

import json
import re
import shutil
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  # lets NumPy hold bf16
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file, save_file

from tests.checkpoints import write_json
from tests.gguf_files import finish

ADAPTERS, RANK = ("a", "b"), 16


def checkpoint(model: str) -> Path:
    patterns = ["*.json", "*.jinja", "model.safetensors"]
    return Path(
        model if Path(model).exists() else snapshot_download(model, allow_patterns=patterns)
    )


def write_adapters(model: str, root: Path) -> dict[str, Path]:
    """Random ones, on every linear of the layers."""
    weights, random = load_file(checkpoint(model) / "model.safetensors"), np.random.default_rng(0)
    for adapter in ADAPTERS:
        tensors = {}
        for name in (name for name in weights if name.endswith("_proj.weight")):
            outputs, inputs = weights[name].shape
            for half, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK))):
                key = f"base_model.model.{name.removesuffix('.weight')}.lora_{half}.weight"
                tensors[key] = random.normal(0, 0.01, shape).astype(np.float32)
        (root / adapter).mkdir(exist_ok=True)
        save_file(tensors, root / adapter / "adapter_model.safetensors")
        write_json(root / adapter / "adapter_config.json", {"r": RANK, "lora_alpha": RANK})
    return {adapter: root / adapter for adapter in ADAPTERS}


def with_layers(model: str, layers: int, root: Path) -> Path:
    source = checkpoint(model)
    if not (copy := root / f"{layers}-{source.name}").exists():
        (_cut_gguf if source.is_file() else _cut_checkpoint)(source, layers, copy)
    return copy


def _is_kept(name: str, layers: int) -> bool:
    return all(int(index) < layers for index in re.findall(r"\.(\d+)\.", name)[:1])


def _cut_checkpoint(source: Path, layers: int, copy: Path) -> None:
    shutil.copytree(source, copy, ignore=shutil.ignore_patterns("*.safetensors"))
    weights = load_file(source / "model.safetensors")
    save_file({k: v for k, v in weights.items() if _is_kept(k, layers)}, copy / "model.safetensors")
    config = json.loads((copy / "config.json").read_text())
    write_json(copy / "config.json", config | {"num_hidden_layers": layers})


def _cut_gguf(source: Path, layers: int, copy: Path) -> None:
    reader = gguf.GGUFReader(source)
    keys = {key: f.contents() for key, f in reader.fields.items() if not key.startswith("GGUF.")}
    writer = gguf.GGUFWriter(copy, family := keys.pop("general.architecture"))
    for tensor in reader.tensors:
        if _is_kept(tensor.name, layers):
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    finish(writer, keys | {f"{family}.block_count": layers})
