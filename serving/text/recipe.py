"""Reads a folder's tokenizer files as transformers does, into the parts of a tokenizer."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import tokenizers
from tokenizers import AddedToken, models, processors

from hloserve.common.text_files import read_json, read_settings
from hloserve.serving.text.families import Family, Step, find_family

_USUAL_NAMES = tuple(f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class Recipe:
    """What a backend is built from. Backends share `model`, so a variant costs little."""

    model: models.Model
    normalizers: list[Step]
    pre_tokenizers: list[Step]
    post_processors: list[Step]
    decoders: list[Step]
    added_tokens: list[AddedToken]  # those that the model lacks get their ids in this order

    @classmethod
    def of(cls, saved: tokenizers.Tokenizer) -> Self:
        return cls(
            saved.model,
            _steps(saved.normalizer),
            _steps(saved.pre_tokenizer),
            _steps(saved.post_processor),
            _steps(saved.decoder),
            [token for _, token in sorted(saved.get_added_tokens_decoder().items())],
        )

    def build(self) -> tokenizers.Tokenizer:
        # Untrimmed, a token's offset includes the space that it starts with.
        untrimmed = [step | {"trim_offsets": False} for step in self.post_processors]
        parts = {
            "model": {"type": "BPE", "vocab": {}, "merges": []},
            "normalizer": _sequence("normalizers", self.normalizers),
            "pre_tokenizer": _sequence("pretokenizers", self.pre_tokenizers),
            "post_processor": _sequence("processors", untrimmed),
            "decoder": _sequence("decoders", self.decoders),
        }
        backend = tokenizers.Tokenizer.from_str(json.dumps(parts))
        backend.model = self.model
        backend.add_tokens(self.added_tokens)
        return backend


def read_recipe(folder: Path) -> tuple[Recipe, dict[str, str], dict[str, Any]]:
    """Returns the recipe, the tokens that have names such as `bos_token`, and the settings."""
    saved = tokenizers.Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8-sig"))
    recipe, settings = Recipe.of(saved), _read_settings(folder)
    family = find_family(settings)
    if family and not _fits(family, recipe):
        family = None
    named = _named_tokens(settings, family.default_tokens if family else {})
    extra = [_token(token, special=True) for token in _extra_tokens(settings)]
    listed = _listed_tokens(folder, settings, saved, [*named.values(), *extra])
    names = {name: token.content for name, token in named.items()}
    for token in listed:
        token.special = token.special or token.content in names.values()
    added = listed if family else [*recipe.added_tokens, *listed]
    known = {token.content for token in added}
    added += [token for token in (*named.values(), *extra) if token.content not in known]
    if family and family.matches_plainly:
        added += [AddedToken(token.content, special=True) for token in (*named.values(), *extra)]
    recipe = replace(recipe, added_tokens=added)
    return (_rebuilt(recipe, family, names) if family else recipe), names, settings


def restyled(token: AddedToken, **flags: bool) -> AddedToken:
    return AddedToken(token.content, **{name: getattr(token, name) for name in _FLAGS} | flags)


def is_byte_level(steps: Iterable[Step]) -> bool:
    return any(step["type"] == "ByteLevel" for step in steps)


def _read_settings(folder: Path) -> dict[str, Any]:
    """A null stays, since it removes a family's default token."""
    path = folder / "tokenizer_config.json"
    settings = read_json(path) if path.exists() else {}
    if "added_tokens_decoder" in settings:  # which outdates the other files
        return settings
    older = read_settings(folder / "special_tokens_map.json")
    if listed := _extra_tokens(settings):
        more = older.get("extra_special_tokens")
        older["additional_special_tokens"] = listed
        if isinstance(more, list):
            older["extra_special_tokens"] = [*listed, *more]
    return settings | older


def _named_tokens(
    settings: Mapping[str, Any], defaults: Mapping[str, str]
) -> dict[str, AddedToken]:
    given = dict.fromkeys(_USUAL_NAMES) | dict(defaults)
    given |= {name: token for name, token in settings.items() if name.endswith("_token")}
    if isinstance(more := settings.get("extra_special_tokens"), dict):
        given |= more
    return {
        name: _token(token, special=True)
        for name, token in given.items()
        if token and isinstance(token, str | dict)
    }


def _extra_tokens(settings: Mapping[str, Any]) -> list[Any]:
    lists = (settings.get(f"{kind}_special_tokens") for kind in ("extra", "additional"))
    return next((tokens for tokens in lists if tokens and isinstance(tokens, list)), [])


def _listed_tokens(
    folder: Path,
    settings: Mapping[str, Any],
    saved: tokenizers.Tokenizer,
    specials: Iterable[AddedToken],
) -> list[AddedToken]:
    """The added tokens that come with an id, in its order."""
    if "added_tokens_decoder" in settings:
        tokens = {int(i): _token(token) for i, token in settings["added_tokens_decoder"].items()}
    else:
        texts = {token.content for token in specials}
        older = read_settings(folder / "added_tokens.json")
        tokens = {i: AddedToken(text, special=text in texts) for text, i in older.items()}
        tokens |= saved.get_added_tokens_decoder()
    return [tokens[token_id] for token_id in sorted(tokens)]


def _token(saved: Any, **flags: bool) -> AddedToken:
    fields = saved if isinstance(saved, dict) else {"content": saved}
    return AddedToken(fields["content"], **{n: fields[n] for n in _FLAGS if n in fields} | flags)


def _fits(family: Family, recipe: Recipe) -> bool:
    """Steps for one kind of vocabulary would lose text with another."""
    has_bytes = is_byte_level([*recipe.pre_tokenizers, *recipe.post_processors, *recipe.decoders])
    return isinstance(recipe.model, models.BPE) and has_bytes == is_byte_level(family.decoders)


def _rebuilt(recipe: Recipe, family: Family, names: Mapping[str, str]) -> Recipe:
    model: Any = recipe.model
    model.byte_fallback = model.fuse_unk = not is_byte_level(family.decoders)
    model.unk_token = names.get("unk_token") if family.knows_unk else None
    model.dropout = model.continuing_subword_prefix = model.end_of_word_suffix = None
    model.ignore_merges = False
    endings = recipe.post_processors if family.adds_bos is None else []
    if family.adds_bos and (bos := names.get("bos_token")):
        ids = [(bos, recipe.build().token_to_id(bos))]
        endings = _steps(processors.TemplateProcessing([bos, "$A"], special_tokens=ids))
    normalizers = [family.normalizer] if family.normalizer else []
    return Recipe(
        model, normalizers, family.pre_tokenizers, endings, family.decoders, recipe.added_tokens
    )


def _steps(part: Any) -> list[Step]:
    return [] if part is None else _flat(json.loads(part.__getstate__()))


def _flat(step: Step) -> list[Step]:
    if step["type"] != "Sequence":
        return [step]
    (members,) = (value for value in step.values() if isinstance(value, list))
    return [inner for member in members for inner in _flat(member)]


def _sequence(key: str, steps: list[Step]) -> Step | None:
    return {"type": "Sequence", key: steps} if steps else None
