"""The scheduler's time for one step, as the queue behind 16 running requests grows."""

import random
import statistics
import time
from collections.abc import Iterator

from hloserve.hlo_tools.contract import CacheKind
from hloserve.runtime.scheduling.budget import StepLimits
from hloserve.runtime.scheduling.keepers import make_keepers
from hloserve.runtime.scheduling.prefix_cache import root_hash
from hloserve.runtime.scheduling.scheduler import Scheduler
from hloserve.runtime.scheduling.sequence import TokenSequence

PROMPT_TOKENS, NEW_TOKENS = 384, 64
QUEUES, ROUNDS, STEPS = (1_000, 10_000), 10, 300


def step_times(num_waiting: int) -> Iterator[float]:
    """Each finished request is replaced, and so is one aborted from the queue at each step."""
    scheduler = Scheduler(StepLimits(16, 512, 16, 16), make_keepers({CacheKind.PAGED: 600}, 16))
    rng = random.Random(0)

    def arrival() -> TokenSequence:
        return TokenSequence(rng.randbytes(4 * PROMPT_TOKENS), root_hash(None))

    for _ in range(num_waiting + 16):
        scheduler.add(arrival())
    while True:
        fickle, spares = arrival(), [arrival() for _ in range(2)]
        start = time.perf_counter()
        scheduler.add(fickle)
        for chunk in scheduler.plan().chunks:
            token_ids = chunk.sequence.token_ids
            if chunk.num_logits:
                token_ids.append(0)
            scheduler.commit(chunk)
            if len(token_ids) == PROMPT_TOKENS + NEW_TOKENS:
                scheduler.remove(chunk.sequence)
                scheduler.add(spares.pop() if spares else arrival())
        scheduler.remove(fickle)
        yield time.perf_counter() - start


def main() -> None:
    runs = {size: step_times(size) for size in QUEUES}
    means: dict[int, list[float]] = {size: [] for size in QUEUES}
    for _ in range(ROUNDS):
        for size, run in runs.items():
            means[size].append(statistics.fmean(next(run) for _ in range(STEPS)))
    short, long = (statistics.median(means[size]) for size in QUEUES)
    for size, seconds in zip(QUEUES, (short, long), strict=True):
        print(f"{size:>6,} waiting: {seconds * 1e6:.0f} us a step")
    print(f"ratio {long / short:.2f}")


if __name__ == "__main__":
    main()
