import numpy as np
import pytest

from hloserve.hlo_tools.ops import Mark, Op
from tests.kernels.harness import Kernel, reference_of

MATRICES, BIASES = [(7, 27, 50), (7, 27, 50), (7, 50, 27)], [(7, 27), (7, 27), (7, 50)]


@pytest.mark.parametrize(("activation", "biases"), [("gelu_tanh", []), ("clamped_silu", BIASES)])
def test_given_routes_match_the_reference_and_a_bad_id_fails_only_its_row(
    build, activation, biases
):
    random, mark = (
        np.random.default_rng(0),
        Mark(Op.ROUTED_EXPERTS, attributes={"activation": activation}),
    )
    x, shares, *weights = (
        random.normal(size=shape).astype(np.float32)
        for shape in [(137, 50), (137, 3), *MATRICES, *biases]
    )
    ids = random.integers(0, 7, shares.shape, np.int32)  # some rows name an expert twice
    ids[3, 1], ids[4, 0] = 7, -1
    whole = Kernel(mark, [x, ids, shares, *weights], build)(x, ids, shares)
    expected = reference_of(mark)(x, ids, shares, *weights)
    np.testing.assert_allclose(whole, expected, atol=2e-3, rtol=1e-4)
    assert np.flatnonzero(np.isnan(whole).any(axis=1)).tolist() == [3, 4]
    one = [x[5:6], ids[5:6], shares[5:6]]
    np.testing.assert_array_equal(
        Kernel(mark, [*one, *weights], build, threads=1)(*one), whole[5:6]
    )
