"""Random ragged attention problems, which every platform's kernel must pass."""

import functools
from dataclasses import dataclass

import numpy as np

from hloserve.hlo_tools.ops import Mark, Op
from tests.kernels.harness import reference_of

TOKENS, ROWS, NUM_BLOCKS, LONGEST = 96, 4, 40, 150
IMAGE = range(95, 140)  # in the longest sequence of a mutual case
# heads, KV heads, head size, block size, window, and maybe the settings of a `Case`
SHAPES = [
    (1, 1, 6, 16, 0),
    (6, 2, 40, 16, 0),
    (4, 2, 128, 32, 0),
    (7, 1, 72, 48, 0),
    (3, 3, 64, 32, 37),
    (6, 2, 24, 16, 20, "soft_cap", "sinks", "mutual"),
    (7, 1, 54, 32, 0, "latent"),
]


@dataclass
class Case:
    mark: Mark
    sequences: list  # (q, k, v) of each
    tables: np.ndarray
    pool: np.ndarray  # all NaN, like the worst that a free block can hold
    sinks: list

    @classmethod
    def make(cls, heads, kv_heads, head_dim, block_size, window, *extras, seed=0):
        random = np.random.default_rng(seed)
        lengths = [1, block_size, int(random.integers(2, 70)), LONGEST]
        sequences = [
            [
                random.normal(size=(n, h, head_dim)).astype(np.float32)
                for h in (heads, kv_heads, kv_heads)
            ]
            for n in lengths
        ]
        scale, sides = {"scale": 1.5 * head_dim**-0.5}, 1 if "latent" in extras else 2
        cap = {"soft_cap": 2.0} if "soft_cap" in extras else {}
        cap |= {"mutual": True} if "mutual" in extras else {}
        return cls(
            Mark(Op.LATENT_ATTENTION, attributes=scale | {"value_size": head_dim - 10})
            if sides == 1
            else Mark(Op.PAGED_ATTENTION, attributes=scale | cap | {"window": window}),
            sequences,
            random.permutation(NUM_BLOCKS).reshape(ROWS, -1).astype(np.int32),
            np.full((NUM_BLOCKS, block_size, sides, kv_heads, head_dim), np.nan, np.float16),
            [random.normal(1, 2, heads).astype(np.float32)] * ("sinks" in extras),
        )

    def is_image(self, sequence, position):
        return "mutual" in self.mark.attributes and sequence == 3 and position in IMAGE

    def operands(self, chunks, pool):
        """`chunks` has (sequence, start, stop) for each row."""
        qkv = [np.concatenate([self.sequences[s][i][a:b] for s, a, b in chunks]) for i in range(3)]
        qkv = [np.pad(x, ((0, TOKENS - len(x)), (0, 0), (0, 0)), constant_values=9) for x in qkv]
        spare = ROWS - len(chunks)
        starts = np.pad(np.cumsum([0] + [b - a for _, a, b in chunks]), (0, spare), "edge")
        lengths = np.pad([b for *_, b in chunks], (0, spare))
        tables = np.pad(self.tables[[s for s, *_ in chunks]], ((0, spare), (0, 0)))
        batch = (starts, lengths, tables, [0, int(self.is_image(*chunks[0][:2])), len(chunks)])
        if self.mark.op is Op.LATENT_ATTENTION:
            qkv = [qkv[0], qkv[1][:, 0]]
        return [*qkv, pool, *(np.array(x, np.int32) for x in batch), *self.sinks]

    def run(self, kernel, seed, pool=None):
        """Feeds all sequences in random chunks and company, and returns all their outputs."""
        random, pool = np.random.default_rng(seed), self.pool.copy() if pool is None else pool
        outputs = [[] for _ in self.sequences]
        while left := [s for s, (q, *_) in enumerate(self.sequences) if len(outputs[s]) < len(q)]:
            chunks, budget = [], TOKENS
            chosen = random.permutation(left)[: random.integers(1, ROWS + 1)]
            for s in sorted(chosen, key=lambda s: not self.is_image(s, len(outputs[s]))):
                start = len(outputs[s])
                size = min(random.choice([1, 2, 17, 90]), len(self.sequences[s][0]) - start, budget)
                if self.is_image(s, start):
                    size = IMAGE.stop - start
                elif self.is_image(s, IMAGE.start) and start < IMAGE.start:
                    size = min(size, IMAGE.start - start)
                chunks += [(s, start, start + size)] if size else []
                budget -= size
            mixed, pool = kernel(*self.operands(chunks, pool))
            rows = iter(np.asarray(mixed))
            for s, start, stop in chunks:
                outputs[s] += [next(rows) for _ in range(start, stop)]
            assert not any(row.any() for row in rows), "padding must come out as zeros"
        return np.concatenate(outputs)


@functools.cache
def expected(shape):
    case = Case.make(*shape)
    return case.run(reference_of(case.mark), seed=0)


def check_attention(shape, make_kernel, tolerance):
    """The kernel matches the reference, and gives the same bits however tokens are batched."""
    case = Case.make(*shape)
    kernel = make_kernel(case)
    actual = case.run(kernel, seed=1)
    np.testing.assert_allclose(actual, expected(shape), atol=tolerance, equal_nan=False)
    np.testing.assert_array_equal(actual, case.run(kernel, seed=2))


def check_saturation(case, kernel):
    q, k, v = case.sequences[0]
    case.sequences[0] = [q, k, np.full_like(v, -1e9)]
    mixed, _ = kernel(*case.operands([(0, 0, 1)], case.pool.copy()))
    np.testing.assert_array_equal(mixed[0], -65504)
