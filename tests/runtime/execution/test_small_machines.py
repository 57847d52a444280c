import mmap

import pytest

from hloserve import HloserveError
from hloserve.common import machine
from hloserve.hlo_tools import SessionConfig, SessionOptions, load_program
from hloserve.kernels.cpu.memory import huge_page_bytes
from hloserve.runtime import Session
from hloserve.runtime.execution.sizing import WORKING_BYTES


def test_memory_is_given_where_huge_pages_are_not(monkeypatch):
    monkeypatch.setattr(mmap, "MADV_HUGEPAGE", 9999)  # the kernel answers EINVAL
    assert huge_page_bytes(5000).tolist() == [0] * 5000


@pytest.mark.parametrize(
    ("quantization", "advice"),
    [
        (None, r"take 0.2 MB, .* --quantization=int8 \(0.1 MB\) or --quantization=int4"),
        ("int8", "take 0.1 MB, .* use --quantization=int4"),
        ("int4", "use a smaller model"),
    ],
)
def test_weights_that_do_not_fit_are_blamed(tiny_bundle, monkeypatch, quantization, advice):
    monkeypatch.setattr(machine, "available_memory_bytes", lambda: WORKING_BYTES["cpu"] + 50_000)
    options = SessionOptions(platform="cpu", max_model_len=16, quantization=quantization)
    with pytest.raises(HloserveError, match=advice):
        Session(tiny_bundle, options)


def test_an_accelerator_is_advised_to_share_the_weights(tiny_bundle):
    program, options = load_program(tiny_bundle), SessionOptions(platform="cuda")
    with pytest.raises(HloserveError, match=r"needs 2.0 GB more .* --tensor_parallel_size"):
        SessionConfig.from_program(program, options, -2 * 10**9)
