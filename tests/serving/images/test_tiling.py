import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hloserve.hlo_tools.image_layout import ImageLayout
from hloserve.serving.images.tiling import Tiling

USUAL = {"patch_size": 16, "resample": 3, "slot": "<i>", "token": "<t>"}
TILES = ImageLayout(fit="tiles", merge_size=4, tile_size=512, longest_edge=2048, **USUAL)
BOUNDED = ImageLayout(fit="bounded", merge_size=2, min_tokens=64, max_tokens=16384, **USUAL)
FILLED = ImageLayout(fit="filled", merge_size=3, max_tokens=280, **USUAL)
SIZES = st.tuples(*[st.integers(1, 8192)] * 2).filter(lambda size: max(size) <= 200 * min(size))


@settings(max_examples=150, derandomize=True)
@given(st.sampled_from([TILES, BOUNDED, FILLED]), SIZES, st.integers(64, 2048))
def test_any_image_fits_any_limit_on_tokens(layout, size, most):
    tiling = Tiling.of(layout, size, most)
    assert 0 < tiling.num_tokens <= most
    assert tiling.text().count("<t>") == tiling.num_tiles


def test_a_screen_keeps_its_size_and_a_photograph_is_shrunk():
    assert Tiling.of(BOUNDED, (1920, 1080), None).tile == (1920, 1088)
    assert Tiling.of(BOUNDED, (4032, 3024), None).num_tokens == 52 * 39


@pytest.mark.slow
@settings(max_examples=300, derandomize=True, deadline=None)
@given(SIZES)
def test_sizes_are_those_of_transformers(size):
    from transformers.models.gemma4 import image_processing_pil_gemma4 as gemma
    from transformers.models.idefics3 import image_processing_pil_idefics3 as idefics
    from transformers.models.qwen2_vl import image_processing_pil_qwen2_vl as qwen

    width, height = size
    bounded = qwen.smart_resize(height, width, 32, 64 * 1024, 2048 * 1024)
    filled = gemma.get_aspect_ratio_preserving_size(height, width, 16, 280 * 9, 3)
    first = idefics._resize_output_size_rescale_to_max_len(height, width, max_len=2048)
    assert Tiling.of(BOUNDED, size, None).tile == bounded[::-1]
    assert Tiling.of(FILLED, size, None).tile == filled[::-1]
    assert Tiling.of(TILES, size, None).steps[0] == first[::-1]
