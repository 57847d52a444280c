"""Embeddings against sentence-transformers and ONNX Runtime, which must be installed.

The texts are runs of words from the manual. Both peers get them sorted by length, which spares them
most padding. All take turns, and each figure is the best round's, or the median query's.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import openai
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from hloserve import LLM
from hloserve.common.machine import usable_cores
from tests.serving.processes import KEY, Server

Embed = Callable[[list[str]], object]
MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
QUERY = "how is the KV cache sized?"


def mixed_texts(count: int) -> list[str]:
    paths, draw = sorted((Path(__file__).parents[1] / "docs").glob("*.md")), random.Random(0)
    words = [word for path in paths for word in path.read_text().split() if word.isalpha()]
    lengths = (min(round(draw.lognormvariate(3.3, 0.9)) + 2, 200) for _ in range(count))
    return [" ".join(words[(at := draw.randrange(len(words) - 200)) : at + n]) for n in lengths]


def sentence_transformers(batch_size: int) -> Embed:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(MODEL, device="cpu")
    return lambda texts: model.encode(texts, batch_size=batch_size)


def onnx_runtime(batch_size: int) -> Embed:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_MODEL, "onnx/model.onnx"), options)
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_truncation(256)
    tokenizer.enable_padding()

    def embed(texts: list[str]) -> np.ndarray:
        order = np.argsort(list(map(len, texts)))
        vectors = np.empty((len(texts), 384), np.float32)
        for start in range(0, len(texts), batch_size):
            chosen = order[start : start + batch_size]
            batch = tokenizer.encode_batch_fast([texts[index] for index in chosen])
            ids, mask = (
                np.array([e.ids for e in batch]),
                np.array([e.attention_mask for e in batch]),
            )
            inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            states = session.run(None, inputs)[0]
            vectors[chosen] = (mask[:, None].astype(np.float32) @ states)[:, 0]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


def in_python(llm: LLM) -> Embed:
    return lambda texts: [r.embedding for r in llm.embed(texts, truncate_prompt_tokens=-1)]


def over_http(server: Server) -> Embed:
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key=KEY)
    create, more = client.embeddings.create, {"truncate_prompt_tokens": -1}
    return lambda texts: [
        e.embedding for e in create(model="tiny", input=texts, extra_body=more).data
    ]


def timed(embed: Embed, texts: list[str]) -> tuple[float, np.ndarray]:
    start = time.perf_counter()
    vectors = embed(texts)
    return time.perf_counter() - start, np.array(vectors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch_size", type=int, default=32, help="of the peers")
    args = parser.parse_args()
    texts = mixed_texts(args.texts)
    with ExitStack() as stack:
        ways = {"sentence-transformers": sentence_transformers(args.batch_size)}
        ways["ONNX Runtime"] = onnx_runtime(args.batch_size)
        for name, quantization in (("f32", None), ("int8", "int8")):
            flags = [f"--quantization={quantization}"] if quantization else []
            llm = stack.enter_context(LLM(MODEL, quantization=quantization))
            ways[f"hloserve {name}"] = in_python(llm)
            ways[f"hloserve {name}, HTTP"] = over_http(stack.enter_context(Server(MODEL, *flags)))
        queries = {
            name: statistics.median(timed(embed, [QUERY])[0] for _ in range(100))
            for name, embed in ways.items()
        }
        rounds = [{name: timed(ways[name], texts) for name in ways} for _ in range(args.rounds)]
    best = {name: min(each[name][0] for each in rounds) for name in ways}
    peer, expected = min(list(best.values())[:2]), rounds[0]["sentence-transformers"][1]
    for name, (_, vectors) in rounds[0].items():
        print(
            f"{name:22} {len(texts) / best[name]:5.0f} texts/s  {peer / best[name]:.2f}x  "
            f"one query {1000 * queries[name]:5.2f} ms  error {abs(vectors - expected).max():.1e}  "
            f"least cosine {(vectors * expected).sum(axis=1).min():.5f}"
        )


if __name__ == "__main__":
    main()
