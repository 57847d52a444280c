"""Writes a GGUF file's tokenizer, templates and sampling defaults as a checkpoint has them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gguf import TokenType

from hloserve.common.errors import HloserveError
from hloserve.models.checkpoints.layout import (
    GENERATION_FILE,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
)

MAX_TOKEN_CHARS = 1024
Step = dict[str, Any]


class _Words(NamedTuple):
    """How a byte-level tokenizer cuts text before it merges. A file gives only a name for that."""

    patterns: Sequence[str]
    takes_whole_words: bool = False  # if they are tokens, whatever the merges would make
    normalizes: bool = False
    adds_bos: bool = False  # if the file does not say


_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _SIGNS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_FIRST = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_TRIPLES = rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}|{_SPACES}"
_DIGITS = rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}|{_SPACES}"
_MARKS = (
    rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
_SCRIPTS = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)


def _by_case(ending: str, number: str) -> list[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return [rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"]


_NAMED_WORDS = {
    "gpt-2": _Words([_FIRST]),
    "smollm starcoder refact": _Words([r"\p{N}", _FIRST]),
    "llama3 llama-v3 llama-bpe falcon3 lfm2": _Words([_TRIPLES], True, adds_bos=True),
    "dbrx smaug-bpe": _Words([_TRIPLES]),
    "qwen2 deepseek-r1-qwen": _Words([_DIGITS], normalizes=True),
    "qwen35": _Words([_MARKS]),
    "tekken": _Words(_by_case("", r"\p{N}"), True, adds_bos=True),
    "gpt-4o": _Words(_by_case(f"{_ENDINGS}?", r"\p{N}{1,3}"), True),
    "deepseek-v3": _Words(_SCRIPTS),
}
_WORDS = {name: words for names, words in _NAMED_WORDS.items() for name in names.split()}
# A file names one or two ends of a reply, where a checkpoint lists them all.
_ENDS = {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|end|>"}
_ENDS |= {"<|return|>", "<|call|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>"}
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_SAMPLING |= {name: name for name in ("top_k", "top_p", "min_p")}
_TEMPLATES = {"": "chat_template.jinja", ".tool_use": "chat_template.tool_use.jinja"}


def text_files(keys: Mapping[str, Any], vocab_size: int, strips: bool) -> dict[str, str]:
    """With `strips`, a control token swallows the space after it."""
    vocabulary = _Vocabulary(keys, vocab_size)
    named = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
    settings = {name: vocabulary.named(kind) for name, kind in named.items()}
    generation = {
        name: float(f"{value:.6g}") if isinstance(value, float) else value  # it was an f32
        for key, name in _SAMPLING.items()
        if (value := keys.get(f"general.sampling.{key}")) is not None
    }
    generation["eos_token_id"] = vocabulary.ends()
    if settings["bos_token"]:
        generation["bos_token_id"] = keys["tokenizer.ggml.bos_token_id"]
    if "tokenizer.ggml.suppress_tokens" in keys:
        generation["suppress_tokens"] = vocabulary.listed("suppress_tokens", int)
    files = {
        TOKENIZER_FILE: vocabulary.tokenizer(strips),
        TOKENIZER_CONFIG_FILE: {name: token for name, token in settings.items() if token},
        GENERATION_FILE: generation,
    }
    texts = {name: json.dumps(value, ensure_ascii=False) + "\n" for name, value in files.items()}
    for suffix, name in _TEMPLATES.items():
        if template := keys.get(f"tokenizer.chat_template{suffix}"):
            if not isinstance(template, str):
                raise HloserveError(f"tokenizer.chat_template{suffix} must be a string")
            texts[name] = template
    return texts


class _Vocabulary:
    def __init__(self, keys: Mapping[str, Any], size: int) -> None:
        self._keys = {key.removeprefix("tokenizer.ggml."): value for key, value in keys.items()}
        tokens, types = self.listed("tokens", str), self.listed("token_type", int)
        if not len(types) == len(tokens) <= size or max(map(len, tokens)) > MAX_TOKEN_CHARS:
            raise HloserveError(
                f"it has {len(tokens):,} tokens, {len(types):,} token types and {size:,} "
                f"embeddings; each token needs both, and at most {MAX_TOKEN_CHARS} characters"
            )
        while types[-1] == TokenType.UNUSED:  # they only pad the embedding
            tokens.pop(), types.pop()
        self._tokens, self._types = tokens, types
        self._ids = {token: i for i, token in reversed(list(enumerate(tokens)))}

    def listed(self, key: str, kind: type) -> list[Any]:
        values = self._keys.get(key)
        if not isinstance(values, list) or (values and type(values[0]) is not kind):
            raise HloserveError(f"tokenizer.ggml.{key} must be a list of {kind.__name__}")
        return list(values)

    def named(self, kind: str) -> str | None:
        id = self._keys.get(f"{kind}_token_id")
        return self._tokens[id] if type(id) is int and 0 <= id < len(self._tokens) else None

    def ends(self) -> list[int]:
        found = {
            t for t in _ENDS & self._ids.keys() if self._types[self._ids[t]] != TokenType.NORMAL
        }
        if "<|return|>" in found:  # where <|end|> only ends one message of a reply
            found.discard("<|end|>")
        tokens = filter(None, (*map(self.named, ("eos", "eot", "eom")), *sorted(found)))
        return [self._ids[token] for token in dict.fromkeys(tokens)]

    def tokenizer(self, strips: bool) -> Step:
        """As tokenizer.json has it."""
        match self._keys.get("model"):
            case "gpt2":
                parts, adds_bos = self._of_bytes()
            case "llama":
                prefix = self._keys.get("add_space_prefix", True)
                parts, adds_bos = self._of_pieces(self._merges_by_score(), prefix), True
            case "gemma4":
                parts, adds_bos = self._of_pieces(self._merges(), False), True
            case other:
                raise HloserveError(
                    f"tokenizer.ggml.model is {other!r:.80}, which is not implemented"
                )
        parts["model"] |= {"type": "BPE", "vocab": self._ids}
        parts["post_processor"] = self._wrapping(self._keys.get("add_bos_token", adds_bos))
        added = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
        plain = {"single_word": False, "lstrip": False, "normalized": False}
        unstripped = {"<|endoftext|>", self.named("bos"), self.named("unknown")}
        parts["added_tokens"] = [
            {"id": id, "content": token, "special": type != TokenType.USER_DEFINED, **plain}
            | {"rstrip": strips and token not in unstripped}
            for id, (token, type) in enumerate(zip(self._tokens, self._types, strict=True))
            if type in added and token and self._ids[token] == id
        ]
        return parts

    def _of_bytes(self) -> tuple[Step, bool]:
        if (words := _WORDS.get(name := self._keys.get("pre", "missing"))) is None:
            raise HloserveError(
                f"tokenizer.ggml.pre is {name!r:.80}, which is not implemented; use a file with "
                f"one of {', '.join(_WORDS)}, or the safetensors checkpoint"
            )
        spell = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
        split = {"type": "Split", "behavior": "Isolated", "invert": False}
        steps = [split | {"pattern": {"Regex": pattern}} for pattern in words.patterns]
        steps.append(spell | {"use_regex": False})
        return {
            "normalizer": {"type": "NFC"} if words.normalizes else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "model": {"merges": self._merges(), "ignore_merges": words.takes_whole_words},
            "decoder": spell,
        }, words.adds_bos

    def _of_pieces(self, merges: list[tuple[str, str]], has_prefix: bool) -> Step:
        def replace(old: str, new: str) -> Step:
            return {"type": "Replace", "pattern": {"String": old}, "content": new}

        normalizers = [replace(" ", "▁")]
        decoders = [replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        if has_prefix:
            normalizers.insert(0, {"type": "Prepend", "prepend": "▁"})
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        model = {"merges": merges, "byte_fallback": True, "fuse_unk": True}
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "model": model | {"unk_token": self.named("unknown")},
            "decoder": {"type": "Sequence", "decoders": decoders},
        }

    def _merges(self) -> list[tuple[str, str]]:
        merges = []
        for merge in self.listed("merges", str):
            left, _, right = merge.partition(" ")
            if not {left, right, left + right} <= self._ids.keys():
                raise HloserveError(f"its merge {merge!r:.80} is not of two tokens into a third")
            merges.append((left, right))
        return merges

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece joins the two neighbours that make the best piece."""
        scores, ids = self.listed("scores", float), self._ids
        pieces = [i for i in ids.values() if self._types[i] == TokenType.NORMAL]
        merges = []
        for token in (self._tokens[i] for i in sorted(pieces, key=lambda i: (-scores[i], i))):
            for cut in range(len(token) - 1, 0, -1):
                if token[:cut] in ids and token[cut:] in ids:
                    merges.append((token[:cut], token[cut:]))
        return merges

    def _wrapping(self, adds_bos: bool) -> Step | None:
        def ends(kind: str, is_added: bool) -> list[str]:
            return [token] if is_added and (token := self.named(kind)) else []

        before, after = ends("bos", adds_bos), ends("eos", self._keys.get("add_eos_token", False))
        marks = [{"SpecialToken": {"id": token, "type_id": 0}} for token in before + after]
        template = [
            *marks[: len(before)],
            {"Sequence": {"id": "A", "type_id": 0}},
            *marks[len(before) :],
        ]
        tokens = {t: {"id": t, "ids": [self._ids[t]], "tokens": [t]} for t in before + after}
        step = {"type": "TemplateProcessing", "single": template, "pair": template}
        return step | {"special_tokens": tokens} if tokens else None
