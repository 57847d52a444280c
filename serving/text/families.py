"""The tokenizer classes that transformers rebuilds, keeping only tokenizer.json's vocabulary.

Steps are written as tokenizer.json writes them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Step = dict[str, Any]

_END = "<|endoftext|>"
_NFC = {"type": "NFC"}
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN3_5_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class Family:
    normalizer: Step | None
    pre_tokenizers: list[Step]
    decoders: list[Step]
    default_tokens: Mapping[str, str] = field(default_factory=dict)
    knows_unk: bool = False  # otherwise a character that has no token is dropped
    adds_bos: bool | None = None  # `None` leaves it to tokenizer.json
    matches_plainly: bool = False  # its special tokens lose `lstrip`, `rstrip` and `normalized`


def find_family(settings: Mapping[str, Any]) -> Family | None:
    """The family that tokenizer_config.json names. `None` takes tokenizer.json as it is."""
    name = str(settings.get("tokenizer_class")).removesuffix("Fast").removesuffix("Tokenizer")
    prefix = settings.get("add_prefix_space")
    match name:
        case "Llama" | "CodeLlama":
            return _llama(name == "CodeLlama", prefix is not False, bool(settings.get("legacy")))
        case "Gemma":
            words = _split({"String": " "}, "MergedWithPrevious")
            tokens = {f"{kind}_token": f"<{kind}>" for kind in ("unk", "bos", "eos", "pad", "mask")}
            return Family(_replace(" ", "▁"), [words], _from_pieces(), tokens, knows_unk=True)
        case "Qwen2" | "Qwen3_5":
            words = _split({"Regex": _QWEN2_WORDS if name == "Qwen2" else _QWEN3_5_WORDS})
            steps = [words, _bytes(prefix) | {"use_regex": False}]
            tokens = dict.fromkeys(("unk_token", "eos_token", "pad_token"), _END)
            return Family(_NFC, steps, [_bytes()], tokens, matches_plainly=name == "Qwen2")
        case "GPT2":
            tokens = dict.fromkeys(("unk_token", "bos_token", "eos_token"), _END)
            return Family(None, [_bytes(prefix)], [_bytes()], tokens)
        case "GPTNeoX":
            tokens = dict.fromkeys(("unk_token", "bos_token", "eos_token"), _END)
            tokens["pad_token"] = "<|padding|>"
            return Family(_NFC, [_bytes(prefix)], [_bytes()], tokens, adds_bos=False)
        case "Cohere":
            tokens = {f"{kind}_token": f"<{kind.upper()}>" for kind in ("unk", "pad", "cls", "sep")}
            tokens |= {"bos_token": "<BOS_TOKEN>", "eos_token": "<|END_OF_TURN_TOKEN|>"}
            tokens["mask_token"] = "<MASK_TOKEN>"
            digits = {"type": "Digits", "individual_digits": True}
            return Family(_NFC, [digits, _bytes(prefix)], [_bytes()], tokens)
    return None


def _llama(is_code: bool, has_prefix: bool, is_legacy: bool) -> Family:
    """A legacy tokenizer also puts `▁` after each special token."""
    scheme = "never" if not has_prefix else "always" if is_legacy and not is_code else "first"
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    strip = {"type": "Strip", "content": " ", "start": int(has_prefix or is_code), "stop": 0}
    steps = [*_from_pieces(), strip]
    tokens = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    if not is_code:
        return Family(None, [spaces], steps, tokens)
    tokens |= {"prefix_token": "▁<PRE>", "middle_token": "▁<MID>", "suffix_token": "▁<SUF>"}
    tokens |= {"eot_token": "▁<EOT>", "fill_token": "<FILL_ME>"}
    return Family(None, [spaces], steps, tokens, knows_unk=True, adds_bos=True)


def _bytes(has_prefix: object = False) -> Step:
    return {"type": "ByteLevel", "add_prefix_space": bool(has_prefix), "trim_offsets": False}


def _split(pattern: dict[str, str], behavior: str = "Isolated") -> Step:
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": False}


def _replace(old: str, new: str) -> Step:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _from_pieces() -> list[Step]:
    return [_replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
