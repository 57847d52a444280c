"""Every family sees what transformers sees, and keeps its bits. Run with -s to see errors."""

import json

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from hloserve import LLM, SamplingParams
from hloserve.common.errors import HloserveError
from hloserve.models.checkpoints.hub import download_checkpoint
from hloserve.models.towers import FAMILIES
from tests.checkpoints import write_json
from tests.families import reference_class
from tests.towers import FIRST_ID, FORMS, asking, picture, write_published

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PARAMS = SamplingParams(max_tokens=12, temperature=0, logprobs=10, ignore_eos=True)
PROCESSORS = {"idefics3": "Idefics3", "smolvlm": "SmolVLM", "gemma3": "Gemma3", "gemma4": "Gemma4"}
PICTURES = [picture(150, 61, 1), picture(9, 20, 2)]


def mean_error(checkpoint, result, **inputs):
    """Over the likeliest tokens, since the first alone is often near certain."""
    import torch

    fields = json.loads((checkpoint / "config.json").read_text())
    model = reference_class(fields).from_pretrained(checkpoint, dtype=torch.float32)
    (choice,) = result.choices
    tokens = list(choice.token_ids)
    ids = torch.tensor([[*result.prompt_token_ids, *tokens[:-1]]])
    if fields["model_type"] not in ("idefics3", "smolvlm"):
        name = "token_type_ids" if fields["model_type"] == "gemma3" else "mm_token_type_ids"
        inputs[name] = (ids == FIRST_ID).long()
    with torch.no_grad():
        logits = model(ids, use_cache=False, logits_to_keep=len(tokens), **inputs).logits[0]
    pairs = zip(choice.logprobs, logits.log_softmax(-1).numpy(), strict=True)
    error = np.mean(
        [abs(top.logprob - row[top.token_id]) for ours, row in pairs for top in ours.top]
    )
    print(f"mean error {error:.5f}")
    return error


def test_every_tower_has_a_form():
    tested = {family for family, *_ in FORMS.values()} | {"qwen3_5_moe"}  # only its text differs
    assert tested == {name for family in FAMILIES for name in family.model_types}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_a_tower_is_accurate_from_the_image_on(tmp_path, caplog, unoptimized_sessions, form):
    import transformers

    checkpoint, (family, *_, settings) = write_published(tmp_path, form), FORMS[form]
    banned = dict.fromkeys(range(FIRST_ID, FIRST_ID + 3), -100)
    chat = asking("Two:", PICTURES[0], "and", PICTURES[1], "Which?")
    with LLM(checkpoint, max_num_batched_tokens=80, num_blocks=40, speculative="off") as llm:
        params = SamplingParams(**vars(PARAMS) | {"logit_bias": banned})
        (result,) = llm.chat(chat, params)
        assert llm.session.same_bits and "In the vision program" not in caplog.text
    kind = getattr(transformers, f"{PROCESSORS.get(family, 'Qwen2VL')}ImageProcessorPil")
    inputs = dict(kind(**settings)(images=[PICTURES], return_tensors="pt"))
    for unused in ("num_crops", "num_soft_tokens_per_image", "rows", "cols"):
        inputs.pop(unused, None)
    assert mean_error(checkpoint, result, **inputs) <= 0.005


@pytest.mark.slow
def test_smolvlm_reads_a_sign_as_transformers_does(tmp_path):
    import transformers

    sign = Image.new("RGB", (400, 300), "skyblue")
    ImageDraw.Draw(sign).text((40, 100), "FOR SALE", "darkred", ImageFont.load_default(70))
    sign.save(path := tmp_path / "sign.jpg")
    checkpoint, question = download_checkpoint(SMOL_VLM), "What does the sign say?"
    with LLM(SMOL_VLM, max_image_tokens=64, num_blocks=40, speculative="off") as llm:
        (result,) = llm.chat(asking(path, question), SamplingParams(temperature=0, logprobs=5))
    assert "for sale" in result.text.lower()
    processor = transformers.AutoProcessor.from_pretrained(checkpoint)
    parts = [{"type": "image"}, {"type": "text", "text": question}]
    text = processor.apply_chat_template(asking(*parts), add_generation_prompt=True)
    inputs = processor(
        images=[Image.open(path)], text=text, return_tensors="pt", size={"longest_edge": 512}
    )
    assert inputs["input_ids"][0].tolist() == list(result.prompt_token_ids)
    assert mean_error(checkpoint, result, pixel_values=inputs["pixel_values"]) <= 0.02


@pytest.mark.slow
def test_a_tower_that_is_not_implemented_leaves_a_model_for_text(tmp_path, caplog):
    write_json(
        write_published(tmp_path, "gemma3") / "preprocessor_config.json", {"do_pan_and_scan": True}
    )
    with LLM(tmp_path, num_blocks=8, speculative="off") as llm:
        assert "do_pan_and_scan is True" in caplog.text
        with pytest.raises(HloserveError, match="reads only text"):
            llm.chat(asking(picture(), "What?"))
