"""Reads a LoRA adapter as PEFT saves it."""

import hashlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import ml_dtypes  # noqa: F401 (so that NumPy knows bfloat16)
import numpy as np
import safetensors
from safetensors.numpy import load_file

from hloserve.common.errors import HloserveError
from hloserve.common.text_files import read_settings, refuse_lfs_pointer
from hloserve.hlo_tools.contract import WRAPPERS

SETTINGS_FILE, TENSORS_FILE = "adapter_config.json", "adapter_model.safetensors"
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
# Settings that make it more than a term of low rank, beside every `use_…` and `…_config`.
_UNSUPPORTED = {"lora_bias", "modules_to_save", "layer_replication", "target_parameters"}
_UNSUPPORTED |= {"trainable_token_indices", "alora_invocation_tokens"}
_HARMLESS = ("use_rslora", "eva_config", "runtime_config")
_KEEPS_BASE = (True, False, "gaussian", "eva", "orthogonal")  # other starts change its weights


class Term(NamedTuple):
    """`x @ down.T @ up` is added to a linear's result."""

    down: np.ndarray  # f32[rank, K]
    up: np.ndarray  # f32[rank, N], with the scale in it


@dataclass(frozen=True, eq=False)
class Adapter:
    name: str
    digest: bytes  # of its terms, so it is the same under any name and on any host
    terms: Mapping[str, Term] = field(repr=False)  # by the name of the linear's weight

    @classmethod
    def read(cls, name: str, folder: Path) -> Self:
        try:
            if not (folder / SETTINGS_FILE).exists() or not (folder / TENSORS_FILE).exists():
                raise HloserveError(f"it needs {SETTINGS_FILE} and {TENSORS_FILE}, as PEFT saves")
            settings = read_settings(folder / SETTINGS_FILE)
            _check(settings)
            refuse_lfs_pointer(folder / TENSORS_FILE)
            terms = _terms(settings, load_file(folder / TENSORS_FILE))
        except (ValueError, TypeError, OSError, re.error, safetensors.SafetensorError) as error:
            raise HloserveError(f"the adapter {name} in {folder}: {error}") from None
        digest = hashlib.sha256()
        for weight, term in terms.items():
            for part in (f"{weight} {term.down.shape} {term.up.shape}".encode(), *term):
                digest.update(bytes(part))
        return cls(name, digest.digest(), terms)


def _check(settings: Mapping[str, Any]) -> None:
    if not isinstance(scales_by_root := settings.get("use_rslora", False), bool):
        raise HloserveError(f"use_rslora is {scales_by_root!r:.40}; it must be true or false")
    wrong = [
        name
        for name, value in settings.items()
        if value and name not in _HARMLESS
        if name in _UNSUPPORTED or re.search("^use_|_config$", name)
    ]
    choices = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": _KEEPS_BASE}
    wrong += [name for name, known in choices.items() if settings.get(name, known[0]) not in known]
    if wrong:
        raise HloserveError(
            f"{wrong[0]} is {settings[wrong[0]]!r:.80}, which is not implemented; merge the "
            "adapter into its base model"
        )


def _terms(settings: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> dict[str, Term]:
    sides: dict[str, dict[str, np.ndarray]] = {}
    for name, tensor in sorted(tensors.items()):
        if not (match := _TENSOR.fullmatch(name)) or tensor.ndim != 2:
            raise HloserveError(f"{name} is not a linear's lora_A or lora_B; merge the adapter")
        sides.setdefault(match[1], {})[match[2]] = tensor.astype(np.float32)
    terms = {}
    for module, pair in sides.items():
        rank = _setting(settings, "r", "rank_pattern", module)
        if len(pair) < 2 or not 0 < rank == len(pair["A"]) == pair["B"].shape[1]:
            raise HloserveError(f"{module} needs a lora_A and a lora_B of its rank, {rank}")
        scale = _setting(settings, "lora_alpha", "alpha_pattern", module)
        scale /= math.sqrt(rank) if settings.get("use_rslora") else rank
        term = Term(pair["A"], np.ascontiguousarray(pair["B"].T * scale))
        if not all((abs(side) <= np.finfo(np.float16).max).all() for side in term):
            raise HloserveError(
                f"{module} holds a NaN or an infinity, in float16; use an earlier checkpoint"
            )
        terms[f"{WRAPPERS.sub('', module)}.weight"] = term
    if not terms:
        raise HloserveError(f"{TENSORS_FILE} is empty; save the adapter again")
    return terms


def _setting(settings: Mapping[str, Any], name: str, patterns: str, module: str) -> float:
    """A pattern is matched against the end of a module's name, and the first one wins."""
    own = dict(settings.get(patterns, {}))
    found = (own[key] for key in own if re.fullmatch(rf"(.*\.)?({key})", module))
    value = next(found, settings.get(name, 8))
    if type(value) not in (int, float) or not math.isfinite(value):
        raise HloserveError(f"{name} or {patterns} has {value!r:.40}; it must be a number")
    return value
