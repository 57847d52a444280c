"""Texts to embed or to rank, in the words of each interface."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from benchmarks.features.rig import Rig, Run
from hloserve.runtime.engine.encoder import Encoder


@dataclass(frozen=True)
class Texts:
    texts: Sequence[str]
    query: str | None = None  # to rank them by
    ways = ("Engine", "Python", "Retrieval", "Command")

    def warm_up(self, rig: Rig, way: str) -> None:
        replace(self, texts=self.texts[:1]).prepare(rig, way)()

    def prepare(self, rig: Rig, way: str) -> Run:
        served, texts, query = rig.served("embedder"), self.texts, self.query
        llm = served.llm
        if way == "Engine":
            tokens = [(llm.tokenizer.encode(text), ()) for text in filter(None, [query, *texts])]
            encoder = llm.runner
            assert isinstance(encoder, Encoder)
            return lambda: len(encoder.submit(tokens).result()) - bool(query)
        if way == "Python":
            return lambda: len(llm.score(query, texts) if query else llm.embed(texts))
        path = "/v1/rerank" if query else "/v1/embeddings"
        body = {"query": query, "documents": texts} if query else {"input": texts}
        if way == "Retrieval":
            return lambda: served.post(path, [body])[0].count(b'"index"')
        if query:
            return lambda: served.batch([{"url": path, "body": body}])[0].count('"index"')
        lines = [{"prompt": text} for text in texts]
        return lambda: sum('"embedding"' in result for result in served.batch(lines))
