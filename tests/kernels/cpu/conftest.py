import pytest

from hloserve.kernels.cpu.library import supported_builds


@pytest.fixture(params=supported_builds())
def build(request):
    """Each instruction set that this processor can run."""
    return request.param
