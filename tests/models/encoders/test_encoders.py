import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from hloserve import LLM, HloserveError
from hloserve.models.encoders import modernbert
from hloserve.models.resolve import resolve_bundle
from tests.checkpoints import VOCAB_SIZE, write_checkpoint, write_json, write_tokenizer
from tests.encoders import MEAN, write_modules, write_pair_tokenizer

TEXTS = ["a", "Several words, é.", "long " * 22]
SIZES = {"vocab_size": VOCAB_SIZE, "hidden_size": 32, "intermediate_size": 40, "pad_token_id": 1}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 200}
DECODER = {"num_key_value_heads": 2, "head_dim": 8}
MODERN = {"local_attention": 8, "classifier_pooling": "mean"}
MODERN |= dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 257)
GEMMA = DECODER | {"use_bidirectional_attention": True, "sliding_window": 8}
GEMMA["layer_types"] = ["sliding_attention", "full_attention"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}{% endfor %}<|im_end|>so?"
)


def saved(folder, name, **settings):
    """Returns a function from ids to the output of transformers."""
    import torch
    import transformers

    kind = getattr(transformers, name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**SIZES, **settings, attn_implementation="eager")).eval()
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    write_pair_tokenizer(folder)

    def run(ids, **more):
        inputs = {key: torch.tensor([value]) for key, value in {"input_ids": ids, **more}.items()}
        return model(**inputs)[0][0].detach().numpy()

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings", "mode", "pool"),
    [
        ("XLMRobertaModel", {"type_vocab_size": 1}, "cls", lambda x: x[0]),
        ("Qwen3Model", DECODER, "lasttoken", lambda x: x[-1]),
        ("MistralModel", DECODER | {"sliding_window": 8}, "lasttoken", lambda x: x[-1]),
        ("Gemma3TextModel", GEMMA, "mean", lambda x: x.mean(axis=0)),
    ],
)
def test_embedders_match_transformers_in_any_batch(tmp_path, name, settings, mode, pool):
    run = saved(tmp_path, name, **settings)
    dense = {"in_features": 32, "out_features": 9, "bias": False}
    write_modules(
        tmp_path, ("Pooling", {"pooling_mode": mode}), ("Dense", dense), ("Normalize", {})
    )
    matrix = np.random.default_rng(0).normal(0, 0.1, (9, 32)).astype(np.float32)
    save_file({"linear.weight": matrix}, tmp_path / "2_Dense/model.safetensors")
    write_json(tmp_path / "config_sentence_transformers.json", {"prompts": {"query": "Q "}})
    with LLM(tmp_path) as llm:
        for text, result in zip(TEXTS, llm.embed(TEXTS, prompt_name="query"), strict=True):
            expected = np.tanh(matrix @ pool(run([257, *f"Q {text}".encode(), 258])))
            expected /= np.linalg.norm(expected)
            np.testing.assert_allclose(result.embedding, expected, atol=2e-5)
            assert llm.embed(f"Q {text}") == [result]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "settings"), [("Bert", {}), ("ModernBert", MODERN)])
def test_cross_encoders_match_transformers_in_any_batch(tmp_path, family, settings):
    run = saved(tmp_path, f"{family}ForSequenceClassification", num_labels=1, **settings)
    with LLM(tmp_path) as llm:
        for text, result in zip(TEXTS, llm.score("why", TEXTS), strict=True):
            second = [*text.encode(), 258]
            types = {"token_type_ids": [0] * 5 + [1] * len(second)} if family == "Bert" else {}
            (logit,) = run([257, *b"why", 258, *second], **types)
            assert result.score == pytest.approx(1 / (1 + np.exp(-logit)), abs=1e-5)
            assert llm.score("why", text) == [result]
        with pytest.raises(HloserveError, match="cannot embed: it scores pairs"):
            llm.embed("a")


@pytest.mark.slow
def test_a_decoder_reranks_by_two_logits_after_its_template(tmp_path):
    run = saved(tmp_path, "Qwen3ForCausalLM", **DECODER)
    write_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    write_modules(tmp_path, ("LogitScore", {"true_token_id": 5, "false_token_id": 9}))
    write_json(
        tmp_path / "sentence_bert_config.json", {"modality_config": {"message": {"format": "flat"}}}
    )
    settings = {"prompts": {"p": "Judge"}, "default_prompt_name": "p"}
    settings["activation_fn"] = "torch.nn.modules.linear.Identity"
    write_json(tmp_path / "config_sentence_transformers.json", settings)
    start, end = [257, *b"system:Judge", 257, *b"query:why", 257, *b"document:"], [258, *b"so?"]
    with LLM(tmp_path) as llm:
        plain, cut = llm.score("why", ["<|im_end|>", "x" * 9999], truncate_prompt_tokens=50)
    assert plain.prompt_token_ids == [*start, *b"<|im_end|>", *end]
    assert cut.prompt_token_ids == [*start, *b"x" * 13, *end]
    logits = run(plain.prompt_token_ids)[-1]
    assert plain.score == pytest.approx(logits[5] - logits[9], abs=1e-4)


def test_a_reranker_whose_tied_head_differs_is_refused(tmp_path):
    weights = load_file(path := write_checkpoint(tmp_path) / "model.safetensors")
    save_file(weights | {"lm_head.weight": -weights["model.embed_tokens.weight"]}, path)
    write_modules(tmp_path, ("LogitScore", {"true_token_id": 5}))
    with pytest.raises(HloserveError, match=r"lm_head\.weight differs from the embedding"):
        resolve_bundle(str(tmp_path))


def test_modernberts_sliding_window_is_half_of_local_attention_and_wins():
    def windows(**fields):
        body = modernbert.build(SIZES | fields | {"model_type": "modernbert"}, classifies=False)
        return [layer.window for layer in body.model.layers]

    assert windows(local_attention=16) == [0, 9]
    assert windows(local_attention=128, sliding_window=8) == [0, 9]


@pytest.mark.slow
def test_a_real_embedder_matches_transformers():
    import torch
    from transformers import AutoModel, AutoTokenizer

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", [*TEXTS, "Many words. " * 500]
    with LLM(name) as llm:
        results = llm.embed(texts, truncate_prompt_tokens=-1)
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    for text, result in zip(texts, results, strict=True):
        inputs = tokenizer(text, truncation=True, max_length=256, return_tensors="pt")
        expected = torch.nn.functional.normalize(model(**inputs)[0].mean(1))[0].detach()
        np.testing.assert_allclose(result.embedding, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("config", "modules", "message"),
    [
        ({}, [("Pooling", {"pooling_mode_max_tokens": True})], "max_tokens"),
        ({}, [("Pooling", {"include_prompt": False})], "include_prompt"),
        ({}, [MEAN, ("LSTM", {})], "LSTM"),
        ({}, [("Normalize", {})], "Normalize after"),
        ({"position_embedding_type": "relative_key"}, [MEAN], "position_embedding_type"),
        ({"model_type": "modernbert", "is_causal": True}, [MEAN], "is_causal is True"),
        ({"model_type": "mpnet"}, [MEAN], "mpnet"),
        ({"architectures": ["BertForSequenceClassification"]}, [], "one label"),
        ({"architectures": ["BertForTokenClassification"]}, [MEAN], "TokenClassification"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, config, modules, message):
    write_json(tmp_path / "config.json", {"model_type": "bert"} | config)
    write_modules(tmp_path, *modules)
    with pytest.raises(HloserveError, match=message):
        resolve_bundle(str(tmp_path))
