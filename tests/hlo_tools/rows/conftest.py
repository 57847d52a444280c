import pytest

from hloserve.models import export
from tests.hlo_tools.rows.zoo import WEIGHTS


@pytest.fixture
def run_export(tmp_path, tiny_checkpoint):
    def run(step, weights=WEIGHTS, kv_shapes=((2, 8),), max_model_len=256):
        settings = {"kv_shapes": kv_shapes, "tokenizer": tiny_checkpoint}
        export(step, weights, tmp_path / "bundle", max_model_len=max_model_len, **settings)
        return tmp_path / "bundle"

    return run
