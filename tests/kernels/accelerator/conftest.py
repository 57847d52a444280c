import importlib.util

import pytest

HAS_TRITON = importlib.util.find_spec("jax.experimental.pallas.triton") is not None


@pytest.fixture(params=["cuda", "tpu"])
def platform(request):
    if request.param == "cuda" and not HAS_TRITON:
        pytest.skip("this jax has no Triton back end; `make test-cuda` installs one that has")
    return request.param
