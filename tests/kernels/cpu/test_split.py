"""A head whose low halves are read only for likely tokens, against the same head read whole."""

import numpy as np
import pytest

from hloserve.hlo_tools import SessionOptions
from hloserve.models.resolve import resolve_bundle
from hloserve.runtime.execution.batch import BatchRow
from hloserve.runtime.execution.session import Session
from tests.checkpoints import write_checkpoint
from tests.kernels.cpu.test_fuse import rewritten
from tests.models.greedy import log_softmax

INT4 = {"quantization": "int4", "calibration": "none"}
SIZES = {"vocab_size": 40_003, "num_hidden_layers": 1}  # the low halves are two chunks
IDS = np.random.default_rng(0).integers(SIZES["vocab_size"], size=24).tolist()


@pytest.fixture(scope="module")
def bundle(tmp_path_factory, cache_dir):
    return resolve_bundle(str(write_checkpoint(tmp_path_factory.mktemp("wide"), **SIZES)))


def opened(bundle, **options):
    return Session(bundle, SessionOptions(num_blocks=2, max_num_batched_tokens=32, **options))


def logits(session, ids, start=0):
    return np.array(session.run([BatchRow(ids, start, [0], len(ids))]))[: len(ids)]


def test_likely_tokens_get_all_their_bits_in_any_batch(bundle):
    with opened(bundle, disable_passes=("split_head",), **INT4) as session:
        whole, whole_bytes = logits(session, IDS), session.weight_bytes
    with opened(bundle, threads=3, **INT4) as session:
        split = logits(session, IDS)
        alone = [logits(session, [token], at) for at, token in enumerate(IDS)]
        assert session.weight_bytes < 1.05 * whole_bytes
    np.testing.assert_array_equal(np.concatenate(alone), split)

    errors = abs(split - whole) / whole.std()
    assert np.take_along_axis(errors, whole.argsort()[:, -3:], axis=1).max() < 0.04
    assert np.mean(errors > 0.04) > 0.2  # so the rest were not all read
    exact, gaps = log_softmax(whole), log_softmax(whole) - log_softmax(split)
    assert (np.exp(exact) * gaps).sum(axis=1).max() < 0.01


def test_only_a_large_head_of_int4_weights_is_split(bundle, tiny_bundle):
    def count(bundle, **options):
        return rewritten(bundle, **options).outcomes["split_head"].changes.total()

    assert count(bundle, **INT4) == 2  # the head, and the embedding that it is tied to
    assert count(bundle, quantization="int8") == count(tiny_bundle, **INT4) == 0
