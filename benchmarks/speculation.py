"""Decode speed with drafts against plain decoding, interleaved, with the same output checked."""

import argparse
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks import SMOL
from hloserve.hlo_tools import SessionOptions
from hloserve.models.resolve import resolve_bundle
from hloserve.runtime import Engine, EngineOptions, Request, SamplingParams, Session

TEXT = """\
Marta keeps bees on the roof of the old printing works. Every spring she carries the hives up six \
flights of stairs, because the lift has been broken for longer than anyone remembers. The bees do \
not mind. They fly to the lime trees along the canal and come back heavy, and by July the honey is \
pale green and tastes faintly of mint. Marta sells it from a folding table on Saturdays, and she \
writes each label by hand. Last year a storm knocked two hives over, and the neighbours came up in \
the rain to help her stand them upright. Since then Marta has left a jar outside every door."""
EDIT = f"Repeat this text, but replace the name Marta with Ines.\n\n{TEXT}"
QUESTION = "Explain how a refrigerator keeps food cold."
POOL = SessionOptions(num_blocks=256)
GREEDY = SamplingParams(max_tokens=128, temperature=0)
SAMPLED = SamplingParams(max_tokens=128, temperature=0.7, top_p=0.9, seed=0)


def chat_request(bundle: Path, message: str, params: SamplingParams) -> Request:
    tokenizer = Tokenizer.from_file(str(bundle / "tokenizer.json"))
    text = f"<|im_start|>user\n{message}<|im_end|>\n<|im_start|>assistant\n"
    return Request(tokenizer.encode(text).ids, params, [tokenizer.token_to_id("<|im_end|>")])


def useless_drafts_request() -> Request:
    """The worst case: the reply keeps to 16 tokens, and in the prompt each pair of them leads to
    a token that the reply never uses, so a lookup nearly always finds a wrong draft."""
    letters = range(1000, 1016)
    prompt = [token for a in letters for b in letters for token in (a, b, 2000)]
    bias = dict.fromkeys(letters, 100.0) | {2000: -100.0}
    return Request(prompt, replace(GREEDY, temperature=4, seed=0, logit_bias=bias))


TASKS: dict[str, Callable[[Path], list[Request]]] = {
    "edit": lambda bundle: [chat_request(bundle, EDIT, GREEDY)],
    "greedy": lambda bundle: [chat_request(bundle, QUESTION, GREEDY)],
    "sampled": lambda bundle: [chat_request(bundle, QUESTION, SAMPLED)],
    "useless": lambda _: [useless_drafts_request()],
    "batch": lambda bundle: [
        chat_request(bundle, QUESTION, replace(SAMPLED, seed=seed, max_tokens=48))
        for seed in range(16)
    ],
}


def compare(name: str, engines: list[Engine], requests: list[Request], rounds: int) -> None:
    before, ratios, rates = engines[1].stats(), [], []
    for index in range(rounds):
        outputs = {
            engine: [choice for (choice,) in engine.generate(requests)]
            for engine in engines[:: 1 if index % 2 else -1]
        }
        plain, drafted = (outputs[engine] for engine in engines)
        assert [each.token_ids for each in plain] == [each.token_ids for each in drafted]
        plain_s, drafted_s = (
            sum(each.timings.finished_s - each.timings.first_token_s for each in choices)
            for choices in (plain, drafted)
        )
        ratios.append(plain_s / drafted_s)
        rates.append(sum(len(each.token_ids) - 1 for each in plain) / plain_s)
    after = engines[1].stats()
    accepted = (after.accepted_draft_tokens - before.accepted_draft_tokens) // rounds
    proposed = (after.draft_tokens - before.draft_tokens) // rounds
    print(
        f"{name}: ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}); "
        f"plain {statistics.median(rates):.0f} tokens/s a stream; "
        f"{accepted} of {proposed} drafts accepted"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--speculative", default="auto")
    parser.add_argument("--draft_model")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=TASKS, default=TASKS)
    arguments = parser.parse_args()
    bundle = resolve_bundle(arguments.model)
    draft = arguments.draft_model and resolve_bundle(arguments.draft_model)
    drafting = EngineOptions(speculative=arguments.speculative, draft_model=draft)
    with ExitStack() as stack:
        engines = [
            stack.enter_context(Engine(stack.enter_context(Session(bundle, POOL)), options))
            for options in (EngineOptions(speculative="off"), drafting)
        ]
        engines[1].wait_for_drafts()
        for name in arguments.only:
            compare(name, engines, TASKS[name](bundle), arguments.rounds)


if __name__ == "__main__":
    main()
