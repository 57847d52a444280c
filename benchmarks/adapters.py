"""Random rank-16 adapters on every linear: the error against peft, and what eight of them cost."""

import argparse
import tempfile
import time
import uuid
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import SMOL
from hloserve import LLM, SamplingParams

PROMPT = list(range(100, 164))


def save_adapters(model: str, folders: list[Path]) -> dict[str | None, np.ndarray]:
    """Returns peft's log-probabilities of the prompt's tokens with the last, and with none."""
    import peft
    import torch
    import transformers

    config = peft.LoraConfig(
        r=16,
        lora_alpha=8,
        use_rslora=True,
        target_modules="all-linear",
        alpha_pattern={"v_proj": 16},
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    adapted = peft.get_peft_model(base, config).eval()

    def logprobs() -> np.ndarray:
        logits = adapted(torch.tensor([PROMPT])).logits[0].detach()
        return logits.log_softmax(-1)[range(len(PROMPT) - 1), PROMPT[1:]].numpy()

    torch.manual_seed(0)
    unchanged = logprobs()  # each lora_B starts as zeros
    for folder in folders:
        for name, weight in adapted.named_parameters():
            if "lora_" in name:
                weight.data.normal_(0, 0.02)
        adapted.save_pretrained(folder)
    return {None: unchanged, "a7": logprobs()}


def rate(llm: LLM, names: list[str | None], max_tokens: int) -> float:
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, temperature=0)
    prompts, start = [[index, *PROMPT] for index in range(len(names))], time.perf_counter()
    llm.generate(prompts, params, lora=names, cache_salt=uuid.uuid4().hex, progress=False)
    return len(names) * max_tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--max_tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    options: dict[str, Any] = {"speculative": "off", "num_blocks": 128}
    with tempfile.TemporaryDirectory() as root:
        folders = {f"a{index}": Path(root, str(index)) for index in range(8)}
        expected = save_adapters(args.model, list(folders.values()))
        with (
            LLM(args.model, **options) as base,
            LLM(args.model, lora_modules=folders, **options) as llm,
        ):
            for name in ("a7", None):
                (result,) = llm.generate(
                    PROMPT, SamplingParams(max_tokens=1, prompt_logprobs=0), lora=name
                )
                scored = result.choices[0].prompt_logprobs or ()
                ours = np.array([entry.logprob for entry in scored if entry])
                error = abs(ours - expected[name])
                print(f"{name or 'base'}: error {error.max():.4f}, on average {error.mean():.4f}")
            ways: dict[str, tuple[LLM, list[str | None]]] = {
                "no adapters loaded": (base, [None] * 8),
                "eight loaded, none used": (llm, [None] * 8),
                "eight in one batch": (llm, list(folders)),
            }
            rounds = [
                [rate(*way, args.max_tokens) for way in ways.values()] for _ in range(args.rounds)
            ]
    best = np.max(rounds, axis=0)
    for name, tokens_per_s in zip(ways, best, strict=True):
        print(f"{name:24} {tokens_per_s:6.1f} tokens/s  {tokens_per_s / best[0]:.0%}")


if __name__ == "__main__":
    main()
