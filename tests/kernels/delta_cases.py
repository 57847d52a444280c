"""Random ragged problems for the gated delta rule, which every platform's kernel must pass."""

import numpy as np

from hloserve.hlo_tools.ops import Mark, Op

MARK = Mark(Op.GATED_DELTA)
TOKENS, LENGTHS, SLOTS = 40, (1, 9, 70), 7
SHAPES = [(1, 1, 5, 32), (4, 2, 20, 64)]  # heads, key heads, key size, value size


class Case:
    def __init__(self, heads, key_heads, key_size, value_size):
        random = np.random.default_rng(0)
        shapes = [(key_heads, key_size)] * 2 + [(heads, value_size)]
        self.sequences = [
            [random.normal(size=(n, *shape)).astype(np.float32) for shape in shapes]
            + list(random.uniform(0.3, 1, (2, n, heads)).astype(np.float32))
            for n in LENGTHS
        ]
        self.pool = np.full((SLOTS, heads, key_size, value_size), np.nan, np.float32)

    def operands(self, chunks, pool):
        """`chunks` has (sequence, start, stop, the slot to read, slots by position) a row."""
        rows = [
            np.concatenate([self.sequences[s][i][a:b] for s, a, b, *_ in chunks]) for i in range(5)
        ]
        rows = [
            np.concatenate([x, np.ones((TOKENS - len(x), *x.shape[1:]), x.dtype)]) for x in rows
        ]
        spare = len(LENGTHS) - len(chunks)
        starts = np.pad(np.cumsum([0] + [b - a for _, a, b, *_ in chunks]), (0, spare), "edge")
        reads = [read for *_, read, _ in chunks] + [-1] * spare
        writes = [slots.get(at + 1, -1) for _, a, b, _, slots in chunks for at in range(a, b)]
        batch = starts, reads, writes + [-1] * (TOKENS - len(writes)), [0, 0, len(chunks)]
        return [*rows, pool, *(np.array(x, np.int32) for x in batch)]

    def run(self, kernel, seed):
        """Feeds random chunks, and goes on from a state that was saved anywhere inside the last."""
        random, pool = np.random.default_rng(seed), self.pool.copy()
        outputs, reads = [[] for _ in LENGTHS], [-1] * len(LENGTHS)
        while left := [s for s, length in enumerate(LENGTHS) if len(outputs[s]) < length]:
            chunks = []
            for s in map(int, random.permutation(left)[: random.integers(1, 4)]):
                start = len(outputs[s])
                stop = min(start + random.choice([1, 2, 13]), LENGTHS[s])
                saved = {random.integers(start, stop) + 1: 2 * s + random.integers(2)}
                chunks.append((s, start, stop, reads[s], saved))
            mixed, pool = kernel(*self.operands(chunks, pool))
            rows = iter(np.asarray(mixed))
            for s, start, stop, _, saved in chunks:
                ((position, reads[s]),) = saved.items()
                outputs[s] += [next(rows) for _ in range(start, stop)][: position - start]
        assert np.isnan(pool[-1]).all(), "a slot that nobody names must stay as it is"
        return np.concatenate(outputs)

    def expected(self):
        """From the rule's definition, in float64."""
        outputs = []
        for sequence in self.sequences:
            state = np.zeros(self.pool.shape[1:])
            for q, k, v, decay, rate in zip(*sequence, strict=True):
                q, k = (x / np.sqrt((x * x).sum(1, keepdims=True) + 1e-6) for x in (q, k))
                q, k = (x.repeat(len(v) // len(x), 0) for x in (q, k))
                state = state * decay[:, None, None]
                error = v - np.einsum("hkv,hk->hv", state, k)
                state = state + np.einsum("h,hk,hv->hkv", rate, k, error)
                outputs.append(np.einsum("hkv,hk->hv", state, q) / np.sqrt(q.shape[1]))
        return np.array(outputs)


def check_delta(shape, make_kernel, tolerance):
    """The kernel follows the rule, and gives the same bits however tokens are batched."""
    case = Case(*shape)
    kernel = make_kernel(case)
    actual = case.run(kernel, seed=1)
    np.testing.assert_allclose(actual, case.expected(), atol=tolerance, equal_nan=False)
    np.testing.assert_array_equal(actual, case.run(kernel, seed=2))
