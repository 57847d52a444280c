"""The text side of a bundle: its tokenizer, chat templates and generation defaults."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hloserve.common.errors import HloserveError
from hloserve.common.text_files import read_settings, read_text
from hloserve.serving.dialects.table import TEXT_TAGS
from hloserve.serving.prompt.generation_config import GenerationConfig
from hloserve.serving.text.tokenizer import Tokenizer

_TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "chat_template.tool_use.jinja"}


@dataclass(frozen=True)
class TemplateSource:
    text: str
    file_name: str


@dataclass(frozen=True)
class TextModel:
    tokenizer: Tokenizer
    templates: Mapping[str, TemplateSource]  # "default" if the model can chat; some add "tool_use"
    generation: GenerationConfig
    eos_ids: tuple[int, ...]
    control_ids: frozenset[int]  # the special tokens that are not text

    @classmethod
    def load(cls, folder: Path, chat_template: Path | None = None) -> TextModel:
        """`chat_template` is a Jinja file that replaces the bundle's own."""
        tokenizer = Tokenizer(folder)
        path = folder / "generation_config.json"
        settings = read_settings(path)
        try:
            generation = GenerationConfig.of(settings)
        except HloserveError as error:
            raise HloserveError(f"{path}: {error}") from None
        named = tokenizer.token_id(tokenizer.named_tokens.get("eos_token", ""))
        eos_ids = generation.eos_ids if named is None else (*generation.eos_ids, named)
        return cls(
            tokenizer=tokenizer,
            templates=_replacement(chat_template) if chat_template else _saved(folder, tokenizer),
            generation=generation,
            eos_ids=tuple(dict.fromkeys(eos_ids)),
            control_ids=frozenset(
                i for i in tokenizer.special_ids if tokenizer.added_tokens[i] not in TEXT_TAGS
            ),
        )

    def control_ids_outside(self, texts: Iterable[str]) -> frozenset[int]:
        """The control tokens that a parser of `texts` need not see."""
        joined, tokens = "\0".join(texts), self.tokenizer.added_tokens
        return frozenset(i for i in self.control_ids if tokens[i] not in joined)


def _replacement(path: Path) -> dict[str, TemplateSource]:
    try:
        text = path.read_text("utf-8-sig")  # it may be a pipe, which can be read only once
    except (OSError, UnicodeDecodeError) as error:
        raise HloserveError(f"cannot read the chat template {path}: {error}") from None
    if not text.strip():
        raise HloserveError(f"the chat template {path} is empty; give a Jinja template")
    return {"default": TemplateSource(text, path.name)}


def _saved(folder: Path, tokenizer: Tokenizer) -> dict[str, TemplateSource]:
    """Jinja files win over tokenizer_config.json, and that over chat_template.json."""
    files = {
        name: TemplateSource(read_text(folder / file_name), file_name)
        for name, file_name in _TEMPLATE_FILES.items()
        if (folder / file_name).exists()
    }
    if "default" in files:
        return files
    if listed := _listed(tokenizer.settings, "tokenizer_config.json"):
        return listed | files
    return _listed(read_settings(folder / "chat_template.json"), "chat_template.json") | files


def _listed(settings: Mapping[str, Any], file_name: str) -> dict[str, TemplateSource]:
    texts = settings.get("chat_template") or {}
    if isinstance(texts, str):
        texts = {"default": texts}
    elif isinstance(texts, list) and all(isinstance(entry, dict) for entry in texts):
        texts = {str(entry.get("name", "default")): entry.get("template") for entry in texts}
    if not (isinstance(texts, dict) and all(isinstance(text, str) for text in texts.values())):
        raise HloserveError(f"chat_template in {file_name} must be a string, or named strings")
    return {name: TemplateSource(text, file_name) for name, text in texts.items()}
