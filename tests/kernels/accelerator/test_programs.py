"""Whole programs on a GPU's or a TPU's kernels, against the CPU's.

They run on the device if there is one, and otherwise in Pallas's interpreter.
"""

import json
from functools import partial

import numpy as np
import pytest

from hloserve import LLM, SamplingParams
from hloserve.cli import inspect_command
from hloserve.hlo_tools import in_place
from hloserve.hlo_tools.options import SessionOptions
from hloserve.hlo_tools.passes.pipeline import Pass
from hloserve.kernels import pipeline
from hloserve.kernels.accelerator.lower import lower_for_accelerator
from hloserve.runtime.execution import sizing
from hloserve.runtime.execution.pjrt import best_platform
from hloserve.runtime.execution.session import Session
from tests.encoders import export_own
from tests.families import FAMILIES, write_family
from tests.models.greedy import greedy
from tests.runtime.engine.test_images import scores
from tests.serving.test_adapters import FIRST, FIRST_TERMS, write_adapter
from tests.towers import write_bundle

pytestmark = pytest.mark.slow


def embed(platform, bundle):
    with LLM(bundle, platform=platform, max_num_batched_tokens=128) as llm:
        return np.array([each.embedding for each in llm.embed(["one", "and a longer one"])])


def score_images(platform, bundle):
    return np.array(
        scores(bundle, platform=platform, max_num_seqs=1, num_blocks=6, max_model_len=64)
    )


def score_with_adapter(platform, bundle, adapter):
    options = {"platform": platform, "max_num_batched_tokens": 24, "max_num_seqs": 2}
    with LLM(
        bundle, lora_modules={"a": adapter}, speculative="off", num_blocks=4, **options
    ) as llm:
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        results = llm.generate([list(range(10))] * 2, params, lora=[None, "a"])
    return np.array([[p.logprob for p in each.prompt_logprobs[1:]] for each in results])


def score_text(platform, bundle):
    options = SessionOptions(
        platform=platform, max_num_batched_tokens=24, max_num_seqs=1, num_blocks=4
    )
    with Session(bundle, options) as session:
        return greedy(session, range(40, 90), 1)[1]


@pytest.fixture(scope="module")
def encoder_bundle(tmp_path_factory):
    return export_own(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def tower_bundle(tmp_path_factory):
    return write_bundle(tmp_path_factory.mktemp("tower"), "gemma3")


@pytest.fixture(scope="module")
def hybrid_bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    return write_family(folder, "qwen3_next", linear_key_head_dim=8, num_experts=2)


@pytest.fixture
def on_both(platform, request, monkeypatch, tmp_path):
    """Gives a call's result on the CPU's kernels, and then on that platform's."""

    def call(function, *arguments):
        expected = function("cpu", *arguments)
        if best_platform() == platform:
            return expected, function(platform, *arguments)
        lower = partial(lower_for_accelerator, platform=platform, interpret=True)
        monkeypatch.setattr(pipeline, "_cpu_passes", lambda *_: [Pass(pipeline.KERNEL_PASS, lower)])
        monkeypatch.setattr(in_place, "pool_copies", lambda *_: [])  # the interpreter makes some
        monkeypatch.setenv("HLOSERVE_CACHE_DIR", str(tmp_path / "cache"))
        return expected, function("cpu", *arguments)

    if best_platform() != platform:
        request.getfixturevalue("unoptimized_sessions")
    monkeypatch.setattr(sizing, "smaller_steps", lambda *_: [])  # each takes seconds to compile
    return call


def test_an_encoder_gives_the_cpus_vectors(on_both, encoder_bundle):
    expected, actual = on_both(embed, encoder_bundle)
    np.testing.assert_allclose(actual, expected, atol=0.01)


def test_an_image_gives_the_cpus_answer_and_its_tower_lowers(
    platform, on_both, tower_bundle, capsys
):
    tower = tower_bundle / "vision.mlirbc"
    inspect_command.run(tower, SessionOptions(platform=platform), as_json=True, dump=None)
    assert json.loads(capsys.readouterr().out)["passes"][-1]["changes"]["linear kernels"] == 14

    expected, actual = on_both(score_images, tower_bundle)
    first, second = expected
    assert 0 < np.abs(actual - expected).mean() < np.abs(first - second).mean() / 5


def test_an_adapter_gives_the_cpus_answer(on_both, tmp_path, tiny_checkpoint, tiny_bundle):
    write_adapter(tmp_path / "adapter", tiny_checkpoint, FIRST, FIRST_TERMS)
    expected, actual = on_both(score_with_adapter, tiny_bundle, tmp_path / "adapter")
    base, adapted = expected
    assert 0 < np.abs(actual - expected).mean() < 0.03 < np.abs(base - adapted).mean() / 3


def test_a_hybrid_with_experts_gives_the_cpus_answer_through_the_kernels(on_both, hybrid_bundle):
    expected, actual = on_both(score_text, hybrid_bundle)
    assert 0 < np.abs(actual - expected).mean() < 0.03


@pytest.mark.parametrize("family", FAMILIES)
def test_on_a_device_every_family_gives_the_cpus_answer(platform, on_both, tmp_path, family):
    if best_platform() != platform:
        pytest.skip("the interpreter would take many minutes")
    expected, actual = on_both(score_text, write_family(tmp_path, family))
    assert 0 < np.abs(actual - expected).mean() < 0.05
