"""A model that knows nothing of hloserve: static shapes, plain ops, and its own names."""

import random
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

from tests.checkpoints import VOCAB_SIZE, write_tokenizer

HEADS, BLOCK_SIZE, PAGES = 2, 4, 12


@dataclass(frozen=True)
class PlainModel:
    dtype: str = "float32"  # of weights, activations and KV
    width: int = 32
    layers: int = 2
    vocab: int = VOCAB_SIZE
    tokens: int = 8
    requests: int = 2
    num_blocks: int = 30
    flat_pool: bool = False

    @property
    def block_shape(self):
        return (BLOCK_SIZE, 2, HEADS, self.width // HEADS)

    def weights(self):
        generator, width = np.random.default_rng(0), self.width

        def normal(inputs, *shape):
            return (generator.standard_normal(shape, np.float32) * inputs**-0.5).astype(
                jnp.dtype(self.dtype)
            )

        return {
            "table": normal(width / 4, self.vocab, width),
            "places": normal(width / 4, BLOCK_SIZE * PAGES, width),
            "qkv": normal(width, self.layers, width, 3, HEADS, width // HEADS),  # stacked by layer
            "up": [normal(width, 4 * width, width) for _ in range(self.layers)],
            "down": [normal(4 * width, 4 * width, width) for _ in range(self.layers)],
        }

    def forward(self, w, ids, positions, attend, wanted):
        x = jnp.take(w["table"], ids, axis=0) + w["places"][positions]
        for layer in range(self.layers):
            q, k, v = jnp.einsum("td,dchk->cthk", jax.nn.standardize(x), w["qkv"][layer])
            x += attend(layer, q, k, v).reshape(x.shape)
            hidden = jnp.tanh(w["up"][layer] @ jax.nn.standardize(x).T).T
            x += hidden @ w["down"][layer]
        return jax.nn.standardize(x[wanted]) @ w["table"].T

    def logits(self, ids):
        """Every position's logits, with no cache and no batch."""
        w = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), self.weights())

        def attend(_, q, k, v):
            return jax.nn.dot_product_attention(q, k, v, is_causal=True)

        places = jnp.arange(len(ids))
        return np.asarray(
            jax.jit(lambda: self.forward(w, jnp.array(ids), places, attend, places))()
        )

    def step(self, inputs):
        meta, pools = inputs["meta"], list(inputs["state"])
        starts, positions = meta["query_start_loc"], inputs["input_positions"]
        slots = jnp.arange(self.tokens)
        rows = (slots[:, None] >= starts[1:-1]).sum(axis=1)
        tables = meta["block_tables"].reshape(self.requests, PAGES)[rows]
        is_real = slots < starts[meta["request_distribution"][2]]
        blocks = jnp.where(is_real, tables[slots, positions // BLOCK_SIZE], self.num_blocks)
        is_seen = jnp.arange(PAGES * BLOCK_SIZE) <= positions[:, None]

        def attend(layer, q, k, v):
            pool = pools[layer].reshape(self.num_blocks, *self.block_shape)
            pool = pool.at[blocks, positions % BLOCK_SIZE].set(
                jnp.stack([k, v], 1).astype(pool.dtype), mode="drop"
            )
            pools[layer] = pool.reshape(pools[layer].shape)
            past = pool[tables].reshape(self.tokens, -1, *self.block_shape[1:])
            past = jnp.where(is_seen[:, :, None, None, None], past, 0).astype(q.dtype)
            return jax.nn.dot_product_attention(
                q[:, None], past[:, :, 0], past[:, :, 1], mask=is_seen[:, None, None]
            )

        wanted = meta["logits_indices"]
        return self.forward(inputs["w"], inputs["input_ids"], positions, attend, wanted), pools

    def save(self, folder, form="mlir", order=0) -> Path:
        """Writes a bundle whose parameters come in an order that `order` picks."""

        def ints(size):
            return jax.ShapeDtypeStruct((size,), jnp.int32)

        shape = (self.num_blocks, *self.block_shape)
        pool = jax.ShapeDtypeStruct((np.prod(shape),) if self.flat_pool else shape, self.dtype)
        sizes = {"query_start_loc": self.requests + 1, "seq_lens": self.requests}
        sizes |= {"block_tables": self.requests * PAGES, "logits_indices": self.requests}
        inputs = {
            "w": self.weights(),
            "state": [pool] * self.layers,
            "meta": {name: ints(size) for name, size in sizes.items()}
            | {"request_distribution": ints(3)},
            "input_ids": ints(self.tokens),
            "input_positions": ints(self.tokens),
        }
        names = random.Random(order).sample(list(inputs), len(inputs))

        def step(a, b, c, d, e):
            return self.step(
                {name: x[name] for name, x in zip(names, (a, b, c, d, e), strict=True)}
            )

        jitted = jax.jit(step, donate_argnums=names.index("state"), keep_unused=True)
        lowered = jitted.lower(*({name: inputs[name]} for name in names))
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        if form == "hlo.pb":
            (folder / "program.hlo.pb").write_bytes(
                lowered.compiler_ir("hlo").as_serialized_hlo_module_proto()
            )
        else:
            dialect = {"mlir": "stablehlo", "hlo": "hlo"}[form]
            (folder / f"program.{form}").write_text(lowered.as_text(dialect, debug_info=True))
        prefix = "abcde"[names.index("w")]
        leaves = jax.tree.leaves_with_path({"w": inputs["w"]})
        save_file(
            {prefix + jax.tree_util.keystr(path): x for path, x in leaves},
            folder / "weights.safetensors",
        )
        write_tokenizer(folder)
        (folder / "tokenizer_config.json").unlink()  # so that it has no chat template
        return folder
