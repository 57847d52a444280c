import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from starlette.testclient import TestClient

from hloserve import LLM, HloserveError, SamplingParams
from hloserve.cli.main import launch
from hloserve.runtime import Engine, EngineOptions, Session
from hloserve.serving.server.app import AppOptions, create_app
from tests.checkpoints import write_json
from tests.models.checkpoints.test_quantized import write_quantised
from tests.runtime.engine.test_disaggregation import SECRET, SERVING, export, with_lease
from tests.runtime.engines import bits, one, request, wait_until

PROMPT = list(range(70))
PARAMS = SamplingParams(max_tokens=4, temperature=0, logprobs=0, ignore_eos=True)
SMALL = {"num_blocks": 32, "max_num_batched_tokens": 32, "speculative": "off"}
# Each module's rank and scale, as these settings mean them.
FIRST = {
    "r": 3,
    "lora_alpha": 6,
    "rank_pattern": {"down_proj": 9},
    "alpha_pattern": {"1.mlp.*": 18},
}
FIRST_TERMS = {"0.self_attn.q_proj": (3, 2), "0.mlp.up_proj": (3, 2), "1.mlp.down_proj": (9, 2)}
FIRST_TERMS |= {"1.mlp.gate_proj": (3, 6), "1.mlp.up_proj": (3, 6), "1.self_attn.k_proj": (3, 2)}
SECOND = {"r": 4, "lora_alpha": 2, "use_rslora": True}
SECOND_TERMS = {"0.self_attn.q_proj": (4, 1), "0.self_attn.v_proj": (4, 1)}


def write_adapter(folder, checkpoint, settings, terms):
    """Returns the checkpoint's weights with the adapter merged into them."""
    weights, random = load_file(checkpoint / "model.safetensors"), np.random.default_rng(0)
    tensors = {}

    def draw(shape):  # few enough bits that float16 holds them, even with the scale
        return random.integers(-40, 40, shape).astype("f") / 128

    for module, (rank, scale) in terms.items():
        name = f"model.layers.{module}"
        outputs, inputs = weights[f"{name}.weight"].shape
        a, b = (draw(shape) for shape in ((rank, inputs), (outputs, rank)))
        tensors |= {f"base_model.model.{name}.lora_{k}.weight": v for k, v in (("A", a), ("B", b))}
        weights[f"{name}.weight"] = weights[f"{name}.weight"].astype("f") + scale * b @ a
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    write_json(folder / "adapter_config.json", settings)
    return weights


def logprobs(results):
    return [[entry.logprob for entry in result.choices[0].logprobs] for result in results]


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, tiny_checkpoint):
    root = tmp_path_factory.mktemp("adapters")
    for name, *form in (("first", FIRST, FIRST_TERMS), ("second", SECOND, SECOND_TERMS)):
        merged = shutil.copytree(tiny_checkpoint, root / f"{name}-merged")
        save_file(write_adapter(root / name, tiny_checkpoint, *form), merged / "model.safetensors")
    return {name: root / name for name in ("first", "second")}


@pytest.fixture(scope="module")
def llm(tiny_bundle, adapters):
    with LLM(tiny_bundle, lora_modules=adapters, **SMALL) as llm:
        yield llm


@pytest.mark.slow
def test_one_step_mixes_adapters_and_no_block_crosses_them(llm):
    names = [None, "first", "second"]
    alone = [llm.generate(PROMPT, PARAMS, lora=name)[0] for name in names]
    mixed = llm.generate([PROMPT] * 3, PARAMS, lora=names, cache_salt="new")
    assert logprobs(mixed) == logprobs(alone)
    assert len({tuple(each) for each in logprobs(alone)}) == 3
    assert llm.engine.stats().cached_tokens == 0
    assert logprobs(llm.generate(PROMPT, PARAMS, lora="first")) == logprobs(alone[1:2])
    assert llm.engine.stats().cached_tokens == 64


@pytest.mark.slow
@pytest.mark.parametrize("name", ["first", "second"])
def test_an_adapter_equals_its_merged_model(llm, adapters, name):
    with LLM(f"{adapters[name]}-merged", **SMALL) as merged:
        expected = logprobs(merged.generate(PROMPT, PARAMS))
    np.testing.assert_allclose(
        logprobs(llm.generate(PROMPT, PARAMS, lora=name)), expected, atol=2e-3
    )


@pytest.mark.slow
def test_the_base_keeps_its_bits_beside_adapters_on_quantised_weights(tiny_bundle, adapters):
    with LLM(tiny_bundle, quantization="int8", **SMALL) as plain:
        (expected,) = logprobs(plain.generate(PROMPT, PARAMS))
    with LLM(tiny_bundle, quantization="int8", lora_modules=adapters, **SMALL) as llm:
        base, adapted = logprobs(llm.generate([PROMPT] * 2, PARAMS, lora=[None, "first"]))
    assert base == expected != adapted


@pytest.mark.slow
@pytest.mark.parametrize("proposer", ["self", "ngram"])
def test_drafts_change_no_bit_of_an_adapter(llm, tiny_bundle, adapters, eager_drafts, proposer):
    names, params = [None, "first", "second"], replace(PARAMS, max_tokens=40)
    expected = logprobs(llm.generate([PROMPT] * 3, params, lora=names, cache_salt=proposer))
    with LLM(tiny_bundle, lora_modules=adapters, **SMALL | {"speculative": proposer}) as drafting:

        def has_drafted():
            assert logprobs(drafting.generate([PROMPT] * 3, params, lora=names)) == expected
            return drafting.engine.stats().accepted_draft_tokens

        wait_until(has_drafted)


@pytest.mark.slow
def test_saved_kv_follows_an_adapters_contents_and_not_its_name(tiny_bundle, adapters, tmp_path):
    results = []
    for name, folder in (("a", "first"), ("a", "second"), ("b", "first")):
        modules = {name: adapters[folder]}
        with LLM(tiny_bundle, lora_modules=modules, kv_cache_dir=tmp_path, **SMALL) as llm:
            results += llm.generate(PROMPT, PARAMS, lora=name)
    assert [result.cached_tokens for result in results] == [0, 0, 64]
    first, second, again = logprobs(results)
    assert first == again != second


@pytest.mark.slow
def test_a_lease_serves_only_its_own_adapter(llm):
    first, second = (request(PROMPT, extras={"lora": name}) for name in ("first", "second"))
    options = llm.session_options
    with (
        Session(llm.bundle, replace(options, role="prefill")) as prefill_session,
        Session(llm.bundle, replace(options, role="decode")) as decode_session,
        Engine(prefill_session, SERVING) as prefill,
        Engine(decode_session, EngineOptions(kv_secret=SECRET)) as decode,
    ):
        for each, cached in ((second, 0), (first, 64)):
            output = one(decode, with_lease(export(prefill, first), each))
            assert output.cached_tokens == cached
            assert bits([output]) == bits([one(llm.engine, replace(each, cache_salt="apart"))])


@pytest.mark.slow
def test_a_request_chooses_an_adapter_as_its_model(llm):
    body = {"model": "second", "prompt": PROMPT, "max_tokens": 4, "temperature": 0, "logprobs": 0}
    client = TestClient(create_app(llm, AppOptions(["tiny"], 8)))
    cards, reply = client.get("/v1/models").json(), client.post("/v1/completions", json=body)
    assert [card["id"] for card in cards["data"]] == ["tiny", "first", "second"]
    assert client.get("/v1/models/second").json() == cards["data"][2]
    (expected,) = logprobs(llm.generate(PROMPT, PARAMS, lora="second"))
    assert reply.json()["choices"][0]["logprobs"]["token_logprobs"] == expected
    with pytest.raises(HloserveError, match="lora_modules has first, second"):
        llm.generate(PROMPT, lora="third")


@pytest.mark.slow
def test_a_batch_line_chooses_an_adapter_as_its_model(llm, tiny_bundle, adapters, tmp_path):
    def run(**folders):
        modules = ",".join(f"{name}={folder}" for name, folder in folders.items())
        flags = SMALL | {"input": source, "output": target, "lora_modules": modules}
        return launch(["generate", str(tiny_bundle), *(f"--{k}={v}" for k, v in flags.items())])

    plain = {"prompt": PROMPT, "max_tokens": 4, "temperature": 0, "logprobs": 0, "ignore_eos": True}
    lines = [plain, plain | {"model": str(tiny_bundle)}, plain | {"model": "first"}]
    lines += [{"url": "/v1/completions", "body": plain | {"model": "second"}}]
    lines += [plain | {"model": "third"}, plain | {"modle": "first"}]
    source, target = tmp_path / "in", tmp_path / "out"
    source.write_text("\n".join(map(json.dumps, lines)))
    assert run(**adapters) == 1
    *results, unknown, misspelt = sorted(
        map(json.loads, target.read_text().splitlines()), key=lambda result: result["line"]
    )
    expected = logprobs(llm.generate([PROMPT] * 4, PARAMS, lora=[None, None, "first", "second"]))
    assert [[entry["logprob"] for entry in each["logprobs"]] for each in results] == expected
    assert "use one of first, second" in unknown["error"] and "write model" in misspelt["error"]
    with pytest.raises(HloserveError, match="another model or other flags"):
        run(first=adapters["second"], second=adapters["first"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"use_rslora": "false"}, "use_rslora is 'false'"),
        ({"lora_alpha": "16"}, "lora_alpha or alpha_pattern has '16'"),
        ({"r": 5}, "of its rank, 5"),
        ({}, "changes lm_head.weight"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tiny_bundle, tmp_path, settings, message):
    sides = {"A": np.ones((8, 64), "f"), "B": np.ones((272, 8), "f")}
    tensors = {f"base_model.model.lm_head.lora_{k}.weight": v for k, v in sides.items()}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    write_json(tmp_path / "adapter_config.json", settings)
    with pytest.raises(HloserveError, match=message):
        LLM(tiny_bundle, lora_modules=[f"bad={tmp_path}"], **SMALL)


@pytest.mark.slow
def test_an_adapter_on_reordered_inputs_is_refused_by_name(tmp_path):
    small, plain = write_quantised(tmp_path, "gptq-sorted")
    write_adapter(tmp_path / "adapter", plain, SECOND, SECOND_TERMS)
    with pytest.raises(
        HloserveError, match=r"q_proj.weight, whose inputs are reordered \(desc_act"
    ):
        LLM(small, lora_modules={"a": tmp_path / "adapter"}, **SMALL)
