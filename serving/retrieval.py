"""Embeds and scores texts on an encoder."""

import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import Result
from hloserve.serving.prompt.encoder_input import EncoderInput, Tokens
from hloserve.serving.prompt.preparation import Preparation

if TYPE_CHECKING:
    from hloserve.runtime.engine.encoder import Encoder

Texts = str | Iterable[str]
_USES = {
    Result.LOGITS: "generates text; use /v1/chat/completions, /v1/completions or LLM.generate",
    Result.EMBEDDING: "embeds texts; use /v1/embeddings, /v1/rerank, /v1/score, LLM.embed or "
    "LLM.score",
    Result.SCORE: "scores pairs of texts; use /v1/rerank, /v1/score or LLM.score",
}


def cannot(verb: str, result: Result) -> HloserveError:
    return HloserveError(f"this model cannot {verb}: it {_USES[result]}")


@dataclass(frozen=True)
class _Encoded:
    prompt_token_ids: Sequence[int]

    @property
    def outputs(self) -> Self:
        """Where vLLM has the result."""
        return self


@dataclass(frozen=True)
class Embedding(_Encoded):
    embedding: list[float]


@dataclass(frozen=True)
class Score(_Encoded):
    score: float


@dataclass(frozen=True)
class Pending:
    """Work that the engine has. Once `future` is done, `finish` makes the values of its rows."""

    future: Future[np.ndarray]
    token_ids: Sequence[Sequence[int]]  # of each value
    num_tokens: int
    finish: Callable[[np.ndarray], np.ndarray]

    def wait(self) -> Iterable[tuple[Sequence[int], Any]]:
        try:
            return zip(self.token_ids, self.finish(self.future.result()).tolist(), strict=True)
        finally:
            self.future.cancel()


class Retrieval:
    def __init__(self, encoder: Encoder, inputs: EncoderInput) -> None:
        self._encoder, self._inputs, self._config = encoder, inputs, encoder.config

    def embed(
        self,
        texts: Texts,
        prompt_name: str | None,
        dimensions: int | None,
        truncate: int | None,
        preparation: Preparation,
    ) -> Pending:
        if self._config.result is not Result.EMBEDDING:
            raise cannot("embed", self._config.result)
        size = self._config.embedding_size
        if dimensions is not None and (type(dimensions) is not int or not 0 < dimensions <= size):
            raise HloserveError(f"dimensions is {dimensions!r:.40}; it must be from 1 to {size:,}")
        tokens = self._encode(zip(as_texts(texts)), prompt_name, truncate, preparation)
        is_cut = dimensions not in (None, size)

        def finish(rows: np.ndarray) -> np.ndarray:
            return _unit(rows[:, :dimensions]) if is_cut else rows

        return self._submit(tokens, [each.ids for each in tokens], finish, preparation)

    def score(
        self,
        queries: Texts,
        documents: Texts,
        prompt_name: str | None,
        truncate: int | None,
        preparation: Preparation,
    ) -> Pending:
        """One query goes with every document, and a list of them with one each."""
        queries, documents = as_texts(queries), as_texts(documents)
        if len(queries) not in (1, len(documents)):
            raise HloserveError(
                f"there are {len(queries):,} queries and {len(documents):,} documents; give one "
                "query, or one for each"
            )
        repeats = len(documents) if len(queries) == 1 else 1
        if self._config.result is Result.SCORE:
            pairs = zip(queries * repeats, documents, strict=True)
            tokens = self._encode(pairs, prompt_name, truncate, preparation)
            return self._submit(tokens, [each.ids for each in tokens], np.ravel, preparation)
        asked = self._encode(zip(queries), prompt_name or "query", truncate, preparation)
        found = self._encode(zip(documents), "document", truncate, preparation)

        def cosines(rows: np.ndarray) -> np.ndarray:
            return (_unit(rows[: len(asked)]) * _unit(rows[len(asked) :])).sum(axis=1)

        ids = [a.ids + b.ids for a, b in zip(asked * repeats, found, strict=True)]
        return self._submit(asked + found, ids, cosines, preparation)

    def _encode(
        self,
        items: Iterable[Sequence[str]],
        prompt_name: str | None,
        truncate: int | None,
        preparation: Preparation,
    ) -> list[Tokens]:
        prompt = self._inputs.prompt(prompt_name)
        return self._inputs.encode(list(items), prompt, truncate, preparation.check_wanted)

    def _submit(
        self,
        tokens: Sequence[Tokens],
        token_ids: Sequence[Sequence[int]],
        finish: Callable[[np.ndarray], np.ndarray],
        preparation: Preparation,
    ) -> Pending:
        future = self._encoder.submit(tokens)
        preparation.on_abandon(future.cancel)
        return Pending(future, token_ids, sum(len(each.ids) for each in tokens), finish)


def as_texts(texts: Any) -> list[str]:
    is_many = isinstance(texts, Iterable) and not isinstance(texts, str | bytes | Mapping)
    listed = list(texts) if is_many else [texts]
    for text in listed:
        if isinstance(text, int | list):
            raise HloserveError(
                "the input holds token ids, which may be another tokenizer's; send text. With "
                "LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"
            )
        if not isinstance(text, str):
            raise HloserveError(f"the input holds {reprlib.repr(text)}; give text")
    return listed


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
