"""Each request, how it starts, and the reply that its values make."""

import base64
import secrets
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
from pydantic import AliasChoices, Field, StrictInt, model_validator

from hloserve.common.errors import HloserveError
from hloserve.serving.limits import MAX_ENCODED_CHARS, MAX_PROMPTS
from hloserve.serving.llm import LLM
from hloserve.serving.prompt.preparation import Preparation
from hloserve.serving.retrieval import Pending, as_texts
from hloserve.serving.server.bodies import ModelBody, Object
from hloserve.serving.server.generation.unsupported import refuse_unsupported

# Other servers' fields that change the result, each with the values at which it does not.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("messages", "task", "instruction", "chat_template_kwargs"), ()),
    **dict.fromkeys(("normalize", "normalized", "use_activation", "activation"), ()),
    **dict.fromkeys(("max_chunks_per_doc", "max_tokens_per_doc", "max_tokens_per_query"), ()),
    **dict.fromkeys(("late_chunking", "return_multivector", "raw_scores"), (False,)),
    **dict.fromkeys(("embedding_type", "output_dtype"), ("float",)),
    "output_dimension": (),
    "rank_fields": (["text"],),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "truncation_side": ("right",),
    "priority": (0,),
}


class RetrievalRequest(ModelBody):
    add_special_tokens: Literal[True] = True
    prompt_name: str | None = Field(
        None, validation_alias=AliasChoices("prompt_name", "input_type")
    )
    truncate_prompt_tokens: StrictInt | None = None
    truncate: bool = Field(False, validation_alias=AliasChoices("truncate", "truncation"))

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        refuse_unsupported(self.model_extra or {}, _UNSUPPORTED)
        return self

    @property
    def cut_to(self) -> int | None:
        is_implied = self.truncate and self.truncate_prompt_tokens is None
        return -1 if is_implied else self.truncate_prompt_tokens

    def start(self, llm: LLM, preparation: Preparation) -> Pending:
        raise NotImplementedError

    def fields(self, values: np.ndarray) -> Object:
        raise NotImplementedError

    def reply(self, pending: Pending, model: str) -> Object:
        """Once the engine is done."""
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), pending.num_tokens)
        fields = self.fields(pending.finish(pending.future.result()))
        return {"id": secrets.token_hex(12), "model": model, **fields, "usage": usage}


class EmbeddingRequest(RetrievalRequest):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: StrictInt | None = None

    def start(self, llm: LLM, preparation: Preparation) -> Pending:
        retrieval, texts = llm.retrieval("embed"), _texts("input", self.input)
        return retrieval.embed(texts, self.prompt_name, self.dimensions, self.cut_to, preparation)

    def fields(self, values: np.ndarray) -> Object:
        is_text = self.encoding_format == "base64"
        vectors = (
            base64.b64encode(row.tobytes()).decode() if is_text else row.tolist() for row in values
        )
        return _listed("embedding", list(vectors))


class ScoreRequest(RetrievalRequest):
    queries: Any = Field(validation_alias=AliasChoices("text_1", "queries", "data_1", "query"))
    documents: Any = Field(validation_alias=AliasChoices("text_2", "documents", "data_2", "items"))

    def document_texts(self) -> list[str]:
        return _texts("documents", self.documents)

    def start(self, llm: LLM, preparation: Preparation) -> Pending:
        retrieval = llm.retrieval("score")
        queries, documents = _texts("queries", self.queries), self.document_texts()
        if len(queries) == 1 and len(queries[0]) * len(documents) > MAX_ENCODED_CHARS:
            raise HloserveError(
                f"with each document, the query comes to over {MAX_ENCODED_CHARS:,} characters; "
                "shorten it"
            )
        return retrieval.score(queries, documents, self.prompt_name, self.cut_to, preparation)

    def fields(self, values: np.ndarray) -> Object:
        return _listed("score", values.tolist())


class RerankRequest(ScoreRequest):
    queries: str = Field(validation_alias="query")
    documents: list[Any]
    top_n: StrictInt = Field(0, ge=0, validation_alias=AliasChoices("top_n", "top_k"))  # 0 is all
    return_documents: bool = True

    def document_texts(self) -> list[str]:
        texts = [d.get("text", d) if isinstance(d, dict) else d for d in self.documents]
        return _texts("documents", texts)

    def fields(self, values: np.ndarray) -> Object:
        texts, results = self.document_texts(), []
        for index in np.argsort(-values, kind="stable")[: self.top_n or None].tolist():
            document = {"document": {"text": texts[index]}} if self.return_documents else {}
            results.append({"index": index, "relevance_score": float(values[index]), **document})
        return {"results": results}


REQUESTS: dict[str, type[RetrievalRequest]] = {
    "/v1/embeddings": EmbeddingRequest,
    "/v1/score": ScoreRequest,
    "/v1/rerank": RerankRequest,
    "/v2/rerank": RerankRequest,
}


def _texts(name: str, value: Any) -> list[str]:
    texts = as_texts(value)
    if not 0 < len(texts) <= MAX_PROMPTS:
        raise HloserveError(f"{name} has {len(texts):,} texts; give from 1 to {MAX_PROMPTS:,}")
    return texts


def _listed(kind: str, values: Sequence[Any]) -> Object:
    data = [{"object": kind, "index": index, kind: value} for index, value in enumerate(values)]
    return {"object": "list", "data": data}
