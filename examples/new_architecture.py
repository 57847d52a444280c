"""Serves an architecture that hloserve does not know: python examples/new_architecture.py OUTPUT

Attention and MLP run side by side from one LayerNorm, heads are gated, all queries share one KV
head, every other layer sees only a window, and logits are capped. The weights are random.
"""

import argparse
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tokenizers import Tokenizer

from hloserve import LLM, SamplingParams
from hloserve.models import Batch, export, ops

LAYERS, HIDDEN, HEADS, HEAD_DIM, WINDOW = 2, 128, 4, 32, 8
FREQUENCIES = 10_000.0 ** -(np.arange(0, HEAD_DIM, 2) / HEAD_DIM)
Weights = dict[str, Any]


def random_weights(vocab_size: int) -> Weights:
    random = np.random.default_rng(0)

    def matrix(outputs: int, inputs: int) -> np.ndarray:
        return random.normal(0, inputs**-0.5, (outputs, inputs)).astype(jnp.bfloat16)

    def layer() -> Weights:
        sizes = {"q": HEADS * HEAD_DIM, "k": HEAD_DIM, "v": HEAD_DIM, "gate": HEADS, "up": 512}
        inward = {name: matrix(size, HIDDEN) for name, size in sizes.items()}
        return inward | {"out": matrix(HIDDEN, HEADS * HEAD_DIM), "down": matrix(HIDDEN, 512)}

    return {"table": matrix(vocab_size, HIDDEN), "layers": [layer() for _ in range(LAYERS)]}


def step(weights: Weights, batch: Batch, pools: list[Array]) -> tuple[Array, list[Array]]:
    """`ops` calls get kernels; everything else is plain JAX, which XLA compiles."""
    x = ops.embedding(weights["table"], batch.input_ids)  # [T, HIDDEN]
    table = ops.rotary_table(batch.input_positions, FREQUENCIES)
    num_tokens = x.shape[0]  # symbolic
    for index, layer in enumerate(weights["layers"]):
        normed = jax.nn.standardize(x)
        q, k, v = (ops.linear(normed, layer[n]).reshape(num_tokens, -1, HEAD_DIM) for n in "qkv")
        q, k = ops.rotary(q, table), ops.rotary(k, table)
        window = WINDOW if index % 2 else 0
        heads, pools[index] = ops.paged_attention(q, k, v, pools[index], batch, window=window)
        heads *= jax.nn.sigmoid(ops.linear(normed, layer["gate"]))[:, :, None]
        hidden = jax.nn.relu(ops.linear(normed, layer["up"])) ** 2
        x += ops.linear(heads.reshape(num_tokens, -1), layer["out"])
        x += ops.linear(hidden, layer["down"])
    x = jax.nn.standardize(ops.select_rows(x, batch.logits_indices))  # [L, HIDDEN]
    return 30 * jnp.tanh(ops.linear(x, weights["table"]) / 30), pools


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", help="the bundle's folder")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    file = Path(args.tokenizer, "tokenizer.json")
    tokenizer = (
        Tokenizer.from_file(str(file))
        if file.exists()
        else Tokenizer.from_pretrained(args.tokenizer)
    )
    export(
        step,
        random_weights(tokenizer.get_vocab_size()),
        args.output,
        kv_shapes=[(1, HEAD_DIM)] * LAYERS,
        max_model_len=512,
        tokenizer=args.tokenizer,
    )
    with LLM(args.output) as llm:
        params = SamplingParams(max_tokens=16, temperature=0)
        print(repr(llm.generate(["Once upon a time"], params)[0].text))


if __name__ == "__main__":
    main()
