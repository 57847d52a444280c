import json
import re
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from starlette.testclient import TestClient

from hloserve import LLM, HloserveError
from hloserve.cli.batch.job import BatchJob
from hloserve.cli.batch.lines import Line
from hloserve.models import ops, run_eagerly
from hloserve.serving.prompt.preparation import Preparation
from hloserve.serving.server.app import AppOptions, create_app
from tests.encoders import WEIGHTS, export_own, own_step
from tests.serving.server.fixtures import served_here

TEXTS = ["zzz", "a cat", "", "cats and dogs " * 6]


@pytest.fixture(scope="module")
def llm(embedder_bundle):
    with LLM(embedder_bundle, max_num_seqs=4) as llm:
        yield llm


@pytest.fixture(scope="module")
def client(llm):
    return TestClient(create_app(llm, AppOptions(["tiny"], 8)))


def test_an_embedder_of_ones_own_gives_the_same_bits_in_any_crowd(llm):
    alone = [llm.embed(text)[0] for text in TEXTS]
    eager = run_eagerly(own_step, WEIGHTS, [r.prompt_token_ids for r in alone], kv_shapes=[])
    np.testing.assert_allclose([r.outputs.embedding for r in alone], eager, atol=1e-5)
    with ThreadPoolExecutor(4) as pool:
        crowds = list(pool.map(lambda count: llm.embed(TEXTS * count), range(8)))
    assert crowds == [alone * count for count in range(8)]


def test_an_embedder_cannot_draft(embedder_bundle, tiny_bundle):
    with pytest.raises(HloserveError, match="draft_model embeds or scores"):
        LLM(tiny_bundle, draft_model=embedder_bundle)


def test_a_query_passes_a_corpus_and_an_abandoned_corpus_stops(llm):
    preparation, before = Preparation(), llm.runner.stats().steps
    corpus = llm.retrieval("embed").embed(["a"] * 40_000, None, None, None, preparation)
    llm.embed("a")
    assert not corpus.future.done()
    preparation.abandon()
    llm.embed("a")
    assert llm.runner.stats().waiting == 0
    assert llm.runner.stats().steps - before < 10_000


def test_prompts_dimensions_and_truncation_are_honoured(llm, client):
    def embed(**body):
        return client.post("/v1/embeddings", json=body).json()["data"][0]["embedding"]

    whole = llm.embed("q: a cat")[0].embedding
    assert embed(input="a cat", prompt_name="query") == embed(input="q: a cat") == whole
    start = whole[:5] / np.linalg.norm(whole[:5])
    np.testing.assert_allclose(embed(input="q: a cat", dimensions=5), start, atol=1e-6)
    assert embed(input="q: a cat and more", truncate_prompt_tokens=10) == whole
    assert embed(input="ab" * 50_000, truncate=True) == embed(input="ab" * 49)


def test_reranking_with_an_embedder_sorts_by_cosine(llm, client):
    query, *vectors = (np.array(r.embedding) for r in llm.embed(["q: cat", *TEXTS]))
    cosines = [query @ v / np.linalg.norm(query) / np.linalg.norm(v) for v in vectors]
    scores = client.post("/v1/score", json={"text_1": "cat", "text_2": TEXTS}).json()["data"]
    np.testing.assert_allclose([each["score"] for each in scores], cosines, atol=1e-6)
    body = {"query": "cat", "documents": [TEXTS[0], {"text": TEXTS[1]}, *TEXTS[2:]], "top_n": 2}
    assert client.post("/v2/rerank", json=body).json()["results"] == [
        {"index": i, "relevance_score": scores[i]["score"], "document": {"text": TEXTS[i]}}
        for i in np.argsort(cosines)[:1:-1].tolist()
    ]


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("embeddings", {"input": [[9906, 1917]]}, "check_embedding_ctx_length=False"),
        ("embeddings", {"input": ["a", "b" * 99]}, "text 1 has over 100 tokens"),
        ("embeddings", {"input": []}, "has 0 texts"),
        ("embeddings", {"input": "a", "dimensions": 17}, "from 1 to 16"),
        ("embeddings", {"input": "a", "prompt_name": "nope"}, "has query, document"),
        ("embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "3 to 100"),
        ("embeddings", {"input": "a", "late_chunking": True}, "late_chunking"),
        ("score", {"text_1": ["a", "b"], "text_2": ["c"]}, "2 queries and 1 documents"),
        ("rerank", {"query": "a", "documents": [{"image": "b"}]}, "give text"),
        ("rerank", {"query": " " * 2**20, "documents": ["a"] * 33}, "characters"),
        ("completions", {"prompt": "a"}, "cannot generate: it embeds texts; use /v1/embeddings"),
        ("responses", {"input": "a"}, "cannot generate"),
    ],
)
def test_bad_requests_get_a_400_that_names_the_fix(client, path, body, message):
    response = client.post(f"/v1/{path}", json=body)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


def test_the_routes_for_operators_work(client):
    assert client.get("/v1/models").json()["data"][0]["max_model_len"] == 100
    assert client.post("/tokenize", json={"prompt": "a"}).json()["tokens"] == [257, 97, 258]
    assert "vllm:prompt_tokens" in client.get("/metrics").text


def test_a_batch_job_embeds_plain_lines_and_answers_posted_ones(llm):
    class Records(dict):
        def write(self, line, record):
            self[line.number] = record

    posted = {"url": "/v1/score", "body": {"text_1": "a", "text_2": "b"}}
    lines = [{"prompt": "a", "text": 7}, posted, {"prompt": "a", "temperature": 1}]
    job = BatchJob(llm, "tiny", {}, str, records := Records())
    assert job.run(Line(i, json.dumps(line)) for i, line in enumerate(lines)) == 1
    assert records[0] == {"text": 7, "embedding": llm.embed("a")[0].embedding, "prompt_tokens": 3}
    assert records[1]["response"]["body"]["data"][0]["score"] == llm.score("a", "b")[0].score
    assert "cannot generate" in records[2]["error"]


@pytest.mark.parametrize("option", [{"num_blocks": 9}, {"speculative": "ngram"}])
def test_options_for_generating_are_refused(embedder_bundle, option):
    with pytest.raises(HloserveError, match=f"{min(option)} is for a model that generates"):
        LLM(embedder_bundle, **option)


def test_a_step_with_caches_cannot_pool(tmp_path):
    def step(weights, batch, pools):
        return ops.pool_rows(ops.embedding(weights["table"], batch.input_ids), batch), pools

    with pytest.raises(HloserveError, match="needs each request whole"):
        export_own(tmp_path, step, kv_shapes=[(1, 8)], prompts=None)


@pytest.mark.parametrize("texts", [TEXTS, TEXTS * 9], ids=["short", "long"])
def test_the_openai_client_gets_the_same_bits(llm, texts):
    with served_here(llm) as server:
        reply = server.client.embeddings.create(model="tiny", input=texts)
    assert [each.embedding for each in reply.data] == [r.embedding for r in llm.embed(texts)]
    assert reply.usage.prompt_tokens == sum(len(text) + 2 for text in texts)


@pytest.mark.slow
def test_the_example_shows_the_three_best_passages(llm, monkeypatch, capsys):
    with served_here(llm) as server:
        monkeypatch.setattr("sys.argv", ["", "What is a block?", f"--url={server.url}/v1"])
        runpy.run_path(str(Path(__file__).parents[2] / "examples/search_docs.py"))
    found = re.findall(r"^(-?\d+\.\d\d) [\w-]+\.md$", capsys.readouterr().out, re.M)
    assert len(found) == 3 and found == sorted(found, key=float, reverse=True)
