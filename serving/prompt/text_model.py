"""The text side of a bundle: its tokenizer, chat templates and generation defaults."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hloserve.common.errors import HloserveError
from hloserve.common.text_files import read_settings
from hloserve.runtime.requests.sampling_params import NEUTRAL, SamplingParams
from hloserve.serving.dialects.reasoning import THINK_CLOSE, THINK_OPEN
from hloserve.serving.dialects.tool_parser import CALL_CLOSE, CALL_OPEN
from hloserve.serving.text.tokenizer import Tokenizer

REPLY_TAGS = frozenset([THINK_OPEN, THINK_CLOSE, CALL_OPEN, CALL_CLOSE])

# Settings that only transformers applies, each with its value that does nothing.
_NOT_APPLIED = {
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "min_new_tokens": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "stop_strings": [],
}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TextModel:
    tokenizer: Tokenizer
    templates: Mapping[str, str]  # "default" if the model can chat; some add "tool_use"
    sampling_defaults: Mapping[str, Any]
    max_new_tokens: int | None
    eos_ids: tuple[int, ...]
    control_ids: frozenset[int]  # the special tokens that the reply parsers need not see

    @classmethod
    def load(cls, folder: Path, chat_template: Path | None = None) -> "TextModel":
        """`chat_template` is a Jinja file that replaces the bundle's own."""
        tokenizer = Tokenizer(folder)
        path = folder / "generation_config.json"
        settings = read_settings(path)
        try:
            defaults = _sampling_defaults(settings)
            eos_ids = _eos_ids(settings, tokenizer)
            max_new_tokens = _max_new_tokens(settings)
        except HloserveError as error:
            raise HloserveError(f"{path}: {error}") from None
        for name, neutral in _NOT_APPLIED.items():
            if settings.get(name, neutral) != neutral:
                logger.warning("%s sets %s, which hloserve does not apply", path, name)
        return cls(
            tokenizer=tokenizer,
            templates=_templates(folder, tokenizer, chat_template),
            max_new_tokens=max_new_tokens,
            sampling_defaults=defaults,
            eos_ids=eos_ids,
            control_ids=frozenset(
                i for i in tokenizer.special_ids if tokenizer.added_tokens[i] not in REPLY_TAGS
            ),
        )


def _sampling_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {name: settings[name] for name in NEUTRAL if name in settings}
    if not isinstance(do_sample := settings.get("do_sample", True), bool):
        raise HloserveError(f"do_sample is {do_sample!r:.40}; it must be true or false")
    if not do_sample:
        defaults["temperature"] = 0.0
    SamplingParams(**defaults)  # a bad value must stop the start, not fail every request
    return defaults


def _max_new_tokens(settings: Mapping[str, Any]) -> int | None:
    count = settings.get("max_new_tokens")
    if count is not None and (type(count) is not int or count < 1):
        raise HloserveError(
            f"max_new_tokens is {count!r:.40}; it must be a whole number, at least 1"
        )
    return count


def _eos_ids(settings: Mapping[str, Any], tokenizer: Tokenizer) -> tuple[int, ...]:
    saved = settings.get("eos_token_id", [])
    ids = saved if isinstance(saved, list) else [saved]
    if not all(type(token_id) is int and token_id >= 0 for token_id in ids):
        raise HloserveError(f"eos_token_id is {saved!r:.80}; it must be an id or a list of ids")
    named = tokenizer.token_id(tokenizer.named_tokens.get("eos_token", ""))
    return tuple(dict.fromkeys(ids if named is None else [*ids, named]))


def _templates(folder: Path, tokenizer: Tokenizer, replacement: Path | None) -> dict[str, str]:
    saved = folder / "chat_template.jinja"
    if path := replacement or (saved.exists() and saved):
        try:
            return {"default": path.read_text("utf-8-sig")}
        except (OSError, UnicodeDecodeError) as error:
            raise HloserveError(f"cannot read the chat template {path}: {error}") from None
    match tokenizer.settings.get("chat_template") or []:
        case str(source):
            return {"default": source}
        case [*entries] if all(isinstance(e, dict) and "template" in e for e in entries):
            return {entry.get("name", "default"): entry["template"] for entry in entries}
    raise HloserveError(f"chat_template in {folder / 'tokenizer_config.json'} must be a string")
