import numpy as np
import pytest

from hloserve.kernels.cpu import fitting
from hloserve.kernels.cpu.fitting import INT4, Fitter
from hloserve.kernels.cpu.library import load_library
from hloserve.kernels.cpu.stored import quantize


def inputs(rows, seed, width=320):
    """A few directions and a few channels carry most of the energy, as in a real model."""
    shared, random = np.random.default_rng(0), np.random.default_rng(seed)
    mixing, sizes = shared.normal(size=(12, width)), shared.lognormal(size=width)
    x = random.normal(size=(rows, 12)) @ mixing + random.normal(size=(rows, width)) * sizes / 2
    return x.astype(np.float32)


WEIGHTS = np.random.default_rng(1).normal(size=(77, 320)).astype(np.float32)


def error_over_rounding(rows, x):
    fitted, rounded = (INT4.widen(each) - WEIGHTS for each in (rows, quantize(WEIGHTS, "int4")))
    return np.square(x @ fitted.T).sum() / np.square(x @ rounded.T).sum()


@pytest.mark.parametrize("span", [2048, 128])
def test_fitting_beats_rounding_on_new_inputs_whatever_the_threads(build, span, monkeypatch):
    monkeypatch.setattr(fitting, "MAX_SPAN", span)
    one, three = (Fitter(load_library(build), inputs(700, 2), n).fit(WEIGHTS) for n in (1, 3))
    np.testing.assert_array_equal(one, three)
    assert error_over_rounding(one, inputs(300, 3)) < 0.3


def test_each_code_is_the_best_for_the_errors_made_before_it(build):
    """Against the method in float64, with NumPy's Cholesky factor."""
    x = inputs(300, 2)
    rows = Fitter(load_library(build), x, 2).fit(WEIGHTS)  # which leaves each row of unit length
    energies = np.square(x, dtype=float).sum(axis=0)
    damping = energies * (fitting.OWN_DAMPING + fitting.DAMPING_FOR_FEW * 320 / 300)
    moments = x.T.astype(float) @ x + np.diag(damping + fitting.MEAN_DAMPING * energies.mean())
    turn = np.kron(
        np.eye(5), [[(-1) ** (i & j).bit_count() / 8 for i in range(64)] for j in range(64)]
    )
    factor, values = np.linalg.cholesky(turn @ moments @ turn), INT4.widen(rows) @ turn
    targets = values + (WEIGHTS @ turn - values) @ factor / np.diag(factor)
    scales = INT4.fields(rows).scales.astype(float).repeat(64, axis=-1).reshape(values.shape)
    nearest = abs(targets[..., None] - scales[..., None] * INT4.levels).min(axis=-1)
    np.testing.assert_allclose(abs(targets - values), nearest, atol=1e-3)


@pytest.mark.parametrize("odd", [0, np.nan, np.inf, 1e6])
@pytest.mark.parametrize("rows", [1, 3])
def test_few_or_odd_inputs_do_no_harm(build, rows, odd):
    x = inputs(rows, 2)
    x[0] *= odd
    assert error_over_rounding(Fitter(load_library(build), x, 2).fit(WEIGHTS), np.eye(320)) < 1.1
