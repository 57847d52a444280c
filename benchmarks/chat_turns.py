"""How many tokens a chat of ten turns computes, against those that are new in it.

The model only has to have a recurrent state; the replies are fixed, since the count follows from
the template. Give Qwen3.5's as --chat_template: it drops the thinking of earlier turns.
"""

import argparse
import random
from pathlib import Path

from hloserve import LLM
from hloserve.runtime import Request, SamplingParams
from hloserve.serving.prompt.prompts import Chat

WORDS = "the ship sailed west on a calm day while its crew mended sails and counted stores".split()  # noqa: SIM905


def text(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(WORDS, k=words))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--chat_template", type=Path)
    args, rng = parser.parse_args(), random.Random(0)
    messages, new = [{"role": "system", "content": text(rng, 1880)}], 0
    last: list[int] = []
    with LLM(args.model, chat_template=args.chat_template, speculative="off") as llm:
        for turn in range(10):
            messages.append({"role": "user", "content": text(rng, 30)})
            prompt = list(llm.jobs.build(Chat(messages), SamplingParams()).request.prompt_token_ids)
            params = SamplingParams(max_tokens=40, ignore_eos=True, seed=turn)
            ((output,),) = llm.engine.generate([Request(prompt, params)])
            pairs = enumerate(zip(prompt, last, strict=False))
            shared = next((index for index, (a, b) in pairs if a != b), len(last))
            print(f"{len(prompt):,} tokens, {shared:,} shared, {output.cached_tokens:,} cached")
            new, last = new + len(prompt) - shared + 39, [*prompt, *output.token_ids[:-1]]
            messages.append({"role": "assistant", "content": text(rng, 60)})
        print(f"{llm.engine.stats().computed_tokens / new:.2f}× the {new:,} new tokens")


if __name__ == "__main__":
    main()
