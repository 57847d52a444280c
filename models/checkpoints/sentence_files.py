"""Reads what the files of sentence-transformers say follows a model's layers."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, RootModel

from hloserve.common.errors import HloserveError
from hloserve.common.text_files import read_settings, read_text
from hloserve.hlo_tools.encoding import Encoding
from hloserve.models.checkpoints.layout import (
    CONFIG_FILE,
    MODULES_FILE,
    SENTENCE_FILE,
    SINGLE_FILE,
    TOKENIZER_CONFIG_FILE,
    TRANSFORMER_FILE,
)
from hloserve.models.layers.fields import Size, validated

ACTIVATIONS = ("Identity", "Sigmoid", "Tanh", "ReLU", "GELU")
_MODES = {"cls": "first", "mean": "mean", "lasttoken": "last"}
_OLD_MODES = {"cls_token": "cls", "mean_tokens": "mean"}


def _activation(path: str) -> str:
    if not path.startswith("torch.") or (name := path.rpartition(".")[2]) not in ACTIVATIONS:
        raise ValueError(f"it must be torch's {' or '.join(ACTIVATIONS)}")
    return name


Activation = Annotated[str, AfterValidator(_activation)]


class Normalize(BaseModel):
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] = "sentence_embedding"


class Dense(Normalize):
    in_features: Size
    out_features: Size
    bias: bool = True
    activation_function: Activation = "Tanh"
    use_residual: Literal[False] = False


class Pooling(BaseModel):
    model_config = ConfigDict(extra="allow")

    pooling_mode: str | list[str] = []
    include_prompt: Literal[True] = True

    def modes(self) -> list[str]:
        """For `ops.pool_rows`. Their results stand side by side."""
        flags = (name for name, is_on in (self.model_extra or {}).items() if is_on)
        old = sorted(n.removeprefix("pooling_mode_") for n in flags if "pooling_mode_" in n)
        old.sort(key=lambda name: name == "lasttoken")
        given = [self.pooling_mode] if isinstance(self.pooling_mode, str) else self.pooling_mode
        modes = given or [_OLD_MODES.get(name, name) for name in old] or ["mean"]
        if other := set(modes) - set(_MODES):
            raise HloserveError(
                f"the pooling mode {min(other)!r} is not implemented; use {', '.join(_MODES)}"
            )
        return [_MODES[mode] for mode in modes]


class LogitScore(BaseModel):
    true_token_id: int = Field(ge=0)
    false_token_id: int | None = Field(None, ge=0)


class _Entry(BaseModel):
    path: str = Field(pattern=r"^(\d+_\w+)?$")
    type: str


class _Transformer(BaseModel):
    max_seq_length: Size | None = None
    do_lower_case: bool = False
    modality_config: dict[Literal["text", "message"], dict[str, Any]] = {}
    processing_kwargs: dict[Literal["chat_template"], dict[str, Any]] = {}
    query_length: None = None
    document_length: None = None


class _Settings(BaseModel):
    model_type: Literal["SentenceTransformer", "CrossEncoder"] = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    activation_fn: Activation = "Sigmoid"
    truncate_dim: None = None


Stage = Pooling | Dense | Normalize | LogitScore
_STAGES: dict[str, type[Stage]] = {k.__name__: k for k in (Pooling, Dense, Normalize, LogitScore)}


@dataclass(frozen=True)
class Recipe:
    stages: Mapping[str, Stage]  # by folder. With none, the model's own classifier gives a score
    score_activation: str
    max_length: int | None
    encoding: Encoding


def module_files(folder: Path) -> list[str]:
    """Those that the listed modules may have."""
    paths = [entry.path for entry in _entries(folder) if entry.path]
    return [f"{path}/{name}" for path in paths for name in (CONFIG_FILE, SINGLE_FILE)]


def read_recipe(folder: Path, classifies: bool) -> Recipe:
    stages: dict[str, Stage] = {}
    for index, entry in enumerate(_entries(folder)):
        package, kind = entry.type.partition(".")[0], entry.type.rpartition(".")[2]
        fits = (
            kind in _STAGES and entry.path if index else (kind, entry.path) == ("Transformer", "")
        )
        if package != "sentence_transformers" or not fits:
            raise HloserveError(
                f"{folder / MODULES_FILE}: {entry.type} in {entry.path!r} is not implemented; use "
                f"a Transformer in the top folder, and then {', '.join(_STAGES)}"
            )
        if index:
            path = folder / entry.path / CONFIG_FILE
            if kind != "Normalize" and not path.exists():
                raise HloserveError(f"{path} is missing; finish the download")
            stages[entry.path] = _checked(_STAGES[kind], read_settings(path), path)
            if isinstance(stage := stages[entry.path], Pooling):
                stage.modes()  # which may refuse
    if not classifies and not (folder / MODULES_FILE).exists():
        stages = {"": Pooling()}  # the library's own default
    order = " ".join(type(stage).__name__ for stage in stages.values())
    if not re.fullmatch("" if classifies else "LogitScore|Pooling( Dense| Normalize)*", order):
        raise HloserveError(
            f"{folder / MODULES_FILE} has {order or 'nothing'} after its Transformer, which is not "
            "implemented; a classifier takes nothing, and others start with Pooling or LogitScore"
        )

    path, config = folder / TRANSFORMER_FILE, read_settings(folder / CONFIG_FILE)
    transformer = _checked(_Transformer, read_settings(path), path)
    message = transformer.modality_config.get("message")
    if message is not None and ("Pooling" in order or message.get("format", "flat") != "flat"):
        raise HloserveError(f"{path}: the modality message is implemented only for flat rerankers")
    section = config.get("sentence_transformers")
    activation = section.get("activation_fn") if isinstance(section, dict) else None
    activation = activation or config.get("sbert_ce_default_activation_function")
    saved = ({"activation_fn": activation} if activation else {}) | read_settings(
        folder / SENTENCE_FILE
    )
    settings = _checked(_Settings, saved, folder / SENTENCE_FILE)
    encoding = Encoding(
        prompts={name: text or "" for name, text in settings.prompts.items()},
        default_prompt_name=settings.default_prompt_name,
        lower_case=transformer.do_lower_case,
        template_variables=message and transformer.processing_kwargs.get("chat_template", {}),
    )
    longest = read_settings(folder / TOKENIZER_CONFIG_FILE).get("model_max_length")
    longest = longest if type(longest) is int and longest > 0 else None
    return Recipe(stages, settings.activation_fn, transformer.max_seq_length or longest, encoding)


def _entries(folder: Path) -> list[_Entry]:
    if not (path := folder / MODULES_FILE).exists():
        return []
    text = read_text(path)
    try:
        return RootModel[list[_Entry]].model_validate(json.loads(text)).root
    except ValueError, RecursionError:
        raise HloserveError(
            f"{path} must list objects, each with a type and a path such as 1_Pooling; restore it"
        ) from None


def _checked[S: BaseModel](kind: type[S], fields: Mapping[str, Any], path: Path) -> S:
    try:
        return validated(kind, fields)
    except HloserveError as error:
        raise HloserveError(f"{path}: {error}") from None
