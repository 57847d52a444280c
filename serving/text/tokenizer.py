"""Text to token ids, and a token id to its bytes."""

import functools
import json
import re
import secrets
from collections.abc import Sequence
from pathlib import Path

import tokenizers
from tokenizers import normalizers

from hloserve.common.errors import HloserveError
from hloserve.common.text_files import read_settings

_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")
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
        path = folder / "tokenizer.json"
        try:
            self._backend = backend = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # the library raises bare Exceptions
            raise HloserveError(f"cannot read the tokenizer {path}: {error}") from None
        backend.no_padding()
        backend.no_truncation()

        self.settings = read_settings(folder / "special_tokens_map.json")
        self.settings |= read_settings(folder / "tokenizer_config.json")
        self.named_tokens: dict[str, str] = {
            name: token["content"] if isinstance(token, dict) else token
            for name in _NAMED_TOKENS
            if (token := self.settings.get(name))
        }
        added = backend.get_added_tokens_decoder()
        self.added_tokens = {token_id: token.content for token_id, token in added.items()}
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)

        # Added tokens are matched before the text is normalized. So `breaker` inside one hides it
        # from that match, and is then deleted: the token's characters are encoded as plain text.
        self.breaker = f"{secrets.randbits(128):039d}"
        late = [token for token in added.values() if token.special and token.normalized]
        backend.add_special_tokens(
            [
                tokenizers.AddedToken(t.content, lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
                for t in late
            ]
        )
        steps = [normalizers.Replace(self.breaker, ""), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])

        decoder = json.loads(backend.decoder.__getstate__()) if backend.decoder else {}
        kinds = {step.get("type") for step in decoder.get("decoders", [decoder])}
        self._byte_level = "ByteLevel" in kinds
        self.token_bytes = functools.cache(self.spell)

    def is_far_over(self, text: str, num_tokens: int) -> bool:
        """Whether a start of the text is already longer. The cost follows `num_tokens` alone."""
        size = _USUAL_CHARS_PER_TOKEN * (num_tokens + _CUT_TOKENS)
        while size < len(text):
            if len(self.encode(text[:size])) > num_tokens + _CUT_TOKENS:
                return True
            size *= 2
        return False

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Encodes without holding the GIL. A BOS that the text has is not added again."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise HloserveError(f"the text is not valid Unicode at index {error.start}") from None
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        token_ids: list[int] = encoding.ids
        bos = self.token_id(self.named_tokens.get("bos_token", ""))
        written_and_added = token_ids[:2] == [bos, bos] and not text.startswith(
            2 * self.named_tokens["bos_token"]
        )
        return token_ids[1:] if add_special_tokens and written_and_added else token_ids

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
        if token_id in self.added_tokens:
            return self.added_tokens[token_id].encode()
        piece = self._backend.id_to_token(token_id)
        if piece is None:  # models pad their vocabulary past the tokenizer's
            return b""
        if self._byte_level:
            return bytes(_BYTE_OF_CHAR[char] for char in piece)
        if match := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(match[1])
        return piece.replace("▁", " ").encode()
