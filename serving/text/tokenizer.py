"""Text to token ids, and a token id to its bytes."""

import functools
import re
import secrets
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import tokenizers

from hloserve.common.errors import HloserveError
from hloserve.serving.text.families import Step
from hloserve.serving.text.recipe import Recipe, is_byte_level, read_recipe, restyled

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_USUAL_CHARS_PER_TOKEN = 6  # above prose and code, so that a prompt that fits is encoded once
_CUT_TOKENS = 256  # more than cutting a text in two can add to its count

# Byte-level vocabularies spell a printable byte as itself, and the others in order from U+0100.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
_BYTE_OF_CHAR = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Tokenizer:
    """A bundle's tokenizer. Safe to share between threads."""

    def __init__(self, folder: Path) -> None:
        try:
            self._recipe, self.named_tokens, self.settings = read_recipe(folder)
            self._backend = self._build(self._recipe)
        except HloserveError:
            raise
        except Exception as error:  # the library raises bare Exceptions
            raise HloserveError(
                f"cannot read the tokenizer {folder / 'tokenizer.json'} with its "
                f"tokenizer_config.json: {error}"
            ) from None
        added = self._backend.get_added_tokens_decoder()
        self.added_tokens = {token_id: token.content for token_id, token in added.items()}
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        # Put inside an added token, it makes `encode` take the token's characters as plain text.
        self.breaker = f"{secrets.randbits(128):039d}"
        self.drops_first_space = any(map(_drops_first_space, self._recipe.decoders))
        self._byte_level = is_byte_level(self._recipe.decoders)
        self.token_bytes = functools.cache(self.spell)
        self._cutting = functools.lru_cache(8)(self._build_cutting)

    def is_far_over(self, text: str, num_tokens: int) -> bool:
        """Whether a start of the text is already longer. The cost follows `num_tokens` alone."""
        return len(self.start_of(text, num_tokens)) < len(text)

    def start_of(self, text: str, num_tokens: int) -> str:
        """A start of the text that is well over `num_tokens` long, or else all of it."""
        size = _USUAL_CHARS_PER_TOKEN * (num_tokens + _CUT_TOKENS)
        while size < len(text):
            if len(self.encode(text[:size])) > num_tokens + _CUT_TOKENS:
                return text[:size]
            size *= 2
        return text

    def encode_all(
        self, items: Sequence[str] | Sequence[tuple[str, str]], cut_to: int | None
    ) -> list[tokenizers.Encoding]:
        """Texts or pairs, with their special tokens. A pair is cut in its longer text first."""
        backend = self._backend if cut_to is None else self._cutting(cut_to)
        return backend.encode_batch_fast(list(items))

    def num_added(self, is_pair: bool) -> int:
        return self._backend.num_special_tokens_to_add(is_pair)

    @property
    def size(self) -> int:
        return self._backend.get_vocab_size()

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Encodes without holding the GIL. A BOS that the text has is not added again."""
        backend = self._breaking if self.breaker in text else self._backend
        token_ids = _encode(backend, text, add_special_tokens)
        bos = self.token_id(self.named_tokens.get("bos_token", ""))
        written_and_added = token_ids[:2] == [bos, bos] and not text.startswith(
            2 * self.named_tokens["bos_token"]
        )
        return token_ids[1:] if add_special_tokens and written_and_added else token_ids

    def encode_part(self, text: str) -> list[int]:
        """The tokens of text in the middle of a reply: nothing is put before it or normalized."""
        return _encode(self._continuing, text, add_special_tokens=False)

    def token_starts(self, text: str, num_tokens: int) -> list[int]:
        """Where each of the `num_tokens` tokens that `encode` made of `text` starts in it."""
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=False)
        if len(encoding) < num_tokens:
            (encoding,) = self._backend.encode_batch([text])
        starts, end = [], 0
        for span, is_added in zip(encoding.offsets, encoding.special_tokens_mask, strict=True):
            start, end = (end, end) if is_added else span
            starts.append(start)
        return starts[-num_tokens:]

    def fold(self, text: str) -> str:
        """Makes texts the same if normalizing might. It is far quicker than the normalizer."""
        kinds = {step["type"] for step in self._recipe.normalizers}
        text = unicodedata.normalize("NFKD", text) if kinds - {"Prepend", "Replace"} else text
        return text.lower() if kinds & {"Lowercase", "BertNormalizer"} else text

    def decode(self, token_ids: Sequence[int]) -> str:
        """The text of a whole sequence, special tokens included."""
        return self._backend.decode(token_ids, skip_special_tokens=False)

    def token_id(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def token_text(self, token_id: int) -> str:
        """A token as text. Part of a character is spelled `bytes:\\xe2\\x82`, as OpenAI does."""
        data = self.token_bytes(token_id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def spell(self, token_id: int) -> bytes:
        """The bytes of a token. `token_bytes` is the same, and remembers them."""
        is_special = token_id in self.special_ids
        piece = self.added_tokens[token_id] if is_special else self._backend.id_to_token(token_id)
        if piece is None:  # models pad their vocabulary past the tokenizer's
            return b""
        if self._byte_level:
            is_text = token_id in self.added_tokens or not _BYTE_OF_CHAR.keys() >= set(piece)
            return piece.encode() if is_text else bytes(_BYTE_OF_CHAR[char] for char in piece)
        if match := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(match[1])
        return piece.replace("▁", " ").encode()

    @functools.cached_property
    def _breaking(self) -> tokenizers.Tokenizer:
        """Finds added tokens before it normalizes the text, and only then deletes the breaker."""
        recipe = self._recipe
        delete = {"type": "Replace", "pattern": {"String": self.breaker}, "content": ""}
        early = [restyled(token, normalized=False) for token in recipe.added_tokens]
        steps = [delete, *recipe.normalizers]
        return self._build(replace(recipe, normalizers=steps, added_tokens=early))

    @functools.cached_property
    def _continuing(self) -> tokenizers.Tokenizer:
        recipe, no_prefix = self._recipe, {"add_prefix_space": False, "prepend_scheme": "never"}
        return replace(
            recipe,
            normalizers=[step for step in recipe.normalizers if step["type"] == "Replace"],
            pre_tokenizers=[step | no_prefix for step in recipe.pre_tokenizers],
            added_tokens=[restyled(t, lstrip=False, rstrip=False) for t in recipe.added_tokens],
        ).build()

    def _build_cutting(self, num_tokens: int) -> tokenizers.Tokenizer:
        backend = self._build(self._recipe)
        backend.enable_truncation(num_tokens)
        return backend

    def _build(self, recipe: Recipe) -> tokenizers.Tokenizer:
        backend = recipe.build()
        backend.encode_special_tokens = bool(self.settings.get("split_special_tokens"))
        return backend


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise HloserveError(f"the text is not valid Unicode at index {error.start}") from None


def _encode(backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    check_unicode(text)
    return backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids


def _drops_first_space(decoder: Step) -> bool:
    if decoder["type"] == "Metaspace":
        return decoder["prepend_scheme"] != "never"
    return decoder["type"] == "Strip" and decoder["content"] == " " and decoder["start"] > 0
