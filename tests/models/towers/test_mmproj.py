"""Each tower as llama.cpp converts it.

`mmproj_headers.json` has the keys and shapes that the converter wrote for each tiny model. With
LLAMA_CPP_SOURCE set to llama.cpp's folder, that runs too.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.options import SessionOptions
from hloserve.models.architectures import read_config
from hloserve.models.checkpoints import tower_model
from hloserve.models.checkpoints.gguf_file import GgufFile
from hloserve.models.checkpoints.gguf_names import projector_among
from hloserve.models.checkpoints.tensors import ComputedTensor
from hloserve.models.exporting.weight_tree import WeightTree
from hloserve.models.resolve import resolve_bundle
from hloserve.models.towers import FAMILIES
from hloserve.runtime import Engine, Session
from hloserve.runtime.requests.tiles import Tile
from tests.checkpoints import write_json
from tests.families import config_of
from tests.models.checkpoints.test_gguf_families import CONVERT, TOKENIZER
from tests.runtime.engines import one, request
from tests.towers import FORMS, tower_of, write_published

HEADERS = json.loads(Path(__file__).with_name("mmproj_headers.json").read_text())
GEMMA3_AS_PUBLISHED = {"query_pre_attn_scalar": 24, "sliding_window_pattern": 6}  # no key has these


@pytest.fixture
def read(tmp_path, monkeypatch):
    def read(form, text_form=None, **changed_keys):
        (keys, listed), (family, changes, *_) = HEADERS[form], FORMS[text_form or form]
        shapes = {name: tuple(map(int, n)) for name, *n in map(str.split, listed.split(", "))}
        tensors = {name: ComputedTensor("F32", shape, (), list) for name, shape in shapes.items()}
        file = GgufFile(keys | changed_keys, tensors)
        monkeypatch.setattr(tower_model, "read_gguf", lambda _: file)
        (tmp_path / "mmproj-F16.gguf").touch()
        write_json(tmp_path / "config.json", config_of(family, **changes))
        return tower_model.gguf_tower(tmp_path / "a.gguf", read_config(tmp_path / "config.json"))

    return read


def test_every_projector_has_a_header():
    names = {value for keys, _ in HEADERS.values() for key, value in keys.items() if "_type" in key}
    assert names == {family.projector for family in FAMILIES}


@pytest.mark.parametrize("form", HEADERS)
def test_a_converted_header_gives_the_tower_that_its_config_does(read, form):
    (actual, checkpoint), expected = read(form), tower_of(form)
    assert checkpoint.take(WeightTree(expected).shapes).keys() == WeightTree(actual).leaves.keys()
    unsaid = {"token", "min_tokens", "max_tokens"}
    assert actual.layout.model_dump(exclude=unsaid) == expected.layout.model_dump(exclude=unsaid)
    assert actual.processor.image_std == pytest.approx(expected.processor.image_std)


def test_another_models_tower_is_refused(read):
    with pytest.raises(HloserveError, match="'gemma3' is not made for a"):
        read("gemma3", "qwen3_5")
    with pytest.raises(HloserveError, match="is not made for a"):
        read("gemma3", **{"clip.vision.projection_dim": 96})


@pytest.mark.parametrize(
    ("model", "chosen", "others"),
    [
        ("Big-4B-UD-Q4_K_XL.gguf", "mmproj-BF16.gguf", ["mmproj-F32.gguf", "mmproj-F16.gguf"]),
        ("big-4b-it-Q8_0.gguf", "mmproj-model-f16.gguf", ["mmproj-big-12b-it-f16.gguf"]),
        ("Big-4B-IQ4_XS.gguf", "mmproj-Big-4B-Q8_0.gguf", ["mmproj-F16.gguf", "Big-4B-F16.gguf"]),
        ("Q8_0/Big.Q8_0-00001-of-00002.gguf", "Big.mmproj-f16.gguf", ["Big.mmproj-Q8_0.gguf"]),
        ("Big-4B-F16.gguf", None, ["mmproj-Big-2B-F16.gguf", "mmproj-F16.gguf.part"]),
    ],
)
def test_a_model_finds_its_own_tower_by_name(model, chosen, others):
    assert projector_among([*others, *filter(None, [chosen])], model) == chosen


@pytest.mark.slow
@pytest.mark.skipif("LLAMA_CPP_SOURCE" not in os.environ, reason="needs llama.cpp's converter")
@pytest.mark.parametrize("form", HEADERS)
def test_converted_files_see_what_their_checkpoint_sees(tmp_path, form):
    unsaid = {"pad_token_id": 0} | (GEMMA3_AS_PUBLISHED if form == "gemma3" else {})
    source, file = write_published(tmp_path / "checkpoint", form, **unsaid), tmp_path / "a.gguf"
    files = source, file, json.dumps(TOKENIZER), tmp_path / "mmproj-a.gguf"
    subprocess.run([sys.executable, "-c", CONVERT, *files], check=True)

    def scores(model):
        with Session(resolve_bundle(str(model)), SessionOptions(num_blocks=8)) as session:
            layout = session.image_layout
            side = layout.tile_size // layout.unit or 5
            shape = side**2, layout.merge_size**2, 3 * layout.patch_size**2
            pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
            tiles = [Tile(2, side, side, bytes(32), pixels.copy)]
            asked = request([5] * (side**2 + 4), 1, logprobs=50, extras={"tiles": tiles})
            with Engine(session) as engine:
                return [logprob for _, logprob in one(engine, asked).logprobs[0].top]

    np.testing.assert_allclose(scores(file), scores(source), atol=0.003)
