import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hloserve.common.errors import HloserveError
from hloserve.models.architectures import architectures, build_model, read_config
from tests.families import FAMILIES, config_of

BASE = {
    "model_type": "qwen3_moe",
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "config.json"

    def read(**fields):
        path.write_text(json.dumps(BASE | fields))
        return read_config(path)

    return read


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"rope_theta": 1e6, "rope_scaling": None}, {"rope_parameters": {"rope_theta": 1000000}}),
        (
            {"rope_theta": 1e6, "rope_scaling": YARN},
            {"rope_parameters": YARN | {"rope_theta": 1e6}},
        ),
        (
            {"rope_theta": 1e6, "rope_scaling": {"type": "yarn", "factor": 4}},
            {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}, "rope_scaling": YARN},
        ),
        ({"torch_dtype": "bfloat16"}, {"dtype": "bfloat16"}),
        ({"num_experts": 16}, {"num_local_experts": 16}),
    ],
)
def test_old_and_new_spellings_are_the_same_model(read, old, new):
    assert read(**old) == read(**new)


def test_head_dim_is_honoured_and_defaults_as_in_transformers(read):
    assert read(head_dim=32, num_key_value_heads=2).kv_shape == (2, 32)
    assert read(model_type="llama").kv_shape == (4, 16)
    assert read(model_type="qwen3").kv_shape == (4, 128)


def test_yarn_added_by_hand_lengthens_the_context(read):
    assert read(max_position_embeddings=40960).max_model_len == 40960
    assert read(max_position_embeddings=40960, rope_scaling=YARN).max_model_len == 131072


def test_attn_factor_multiplies_yarns_attention_factor(read):
    rope = read(rope_scaling=YARN | {"attn_factor": 0.8782488562869419}).rope
    assert rope.scale == pytest.approx(1)
    assert read(rope_scaling=YARN | {"attn_factor": 0.5, "attention_factor": 3}).rope.scale == 1.5


def test_window_counts_only_when_switched_on(read):
    fields = {"model_type": "qwen2", "sliding_window": 9, "max_window_layers": 3}
    assert [read(**fields).window(layer) for layer in range(4)] == [0, 0, 0, 0]
    config = read(**fields, use_sliding_window=True)
    assert [config.window(layer) for layer in range(4)] == [0, 0, 0, 9]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "opt"}, "model_type 'opt'.* not supported; .*\\n.* gpt2, .* llama, "),
        ({"architectures": ["Qwen3MoeForSequenceClassification"]}, "SequenceClassification"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, "rope_type 'dynamic' is not implemented"),
        ({"rope_scaling": YARN | {"mrope_section": [1]}}, "mrope_section is not implemented"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "factor is missing"),
        ({"rope_scaling": {"factor": 2}}, "factor is not implemented.*rope_type is 'default'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor is 0.5"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ({"final_logit_softcapping": 30}, "final_logit_softcapping is 30"),
        ({"is_causal": False}, "is_causal is False"),
        ({"model_type": "llama", "sliding_window": 64}, "sliding_window is 64"),
        ({"layer_types": ["linear_attention"] * 4}, "layer_types.0 is 'linear_attention'"),
        ({"layer_types": ["full_attention"]}, "layer_types has 1 entries"),
        ({"layer_types": ["sliding_attention"] * 4}, "needs use_sliding_window"),
        ({"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50}, "attn_logit_softcapping is"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional"),
        ({"model_type": "gemma3_text", "rope_parameters": YARN}, "rope_parameters has factor"),
        ({"model_type": "gemma4_text", "num_kv_shared_layers": 1}, "no layer of some type"),
        (
            {"model_type": "gemma4_text", "per_layer_config": {"1": {"x": 1}}},
            "per_layer_config.1.x",
        ),
        ({"model_type": "gpt_oss", "num_key_value_heads": 2, "swiglu_limit": 5}, "swiglu_limit is"),
        ({"model_type": "deepseek_v3", "scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "'mistral4'"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"max_position_embeddings": 0}, "(?<!original_)max_position_embeddings is 0"),
        ({"head_dim": 7}, "head_dim is 7"),
        ({"num_experts": 4}, "num_experts_per_tok is 8"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(read, fields, message):
    with pytest.raises(HloserveError, match=f"config.json: .*{message}"):
        read(**fields)


NAMES = [*YARN, "architectures", "rope_scaling", "rope_theta", "rope_parameters", "text_config"]
NAMES += sorted({name for each in architectures().values() for name in each.config.model_fields})
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "yarn", "4"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(NAMES), inner),
    max_leaves=4,
)


@settings(derandomize=True, deadline=None, max_examples=400)
@given(family=st.sampled_from(list(FAMILIES)), data=st.data())
def test_any_value_gives_a_usable_config_or_a_clear_error(read, family, data):
    fields = config_of(family)
    text = fields.get("text_config", fields)
    names = st.sampled_from(NAMES) | st.sampled_from(list(text))
    text |= data.draw(st.dictionaries(names, VALUES, max_size=2))
    try:
        config = read(**fields)
    except HloserveError as error:
        assert "config.json" in str(error)
    else:
        assert config.max_model_len > 0
        assert min(config.kv_shape) > 0 and build_model(config).kv_shapes
