"""Greedy decoding straight on a `Session`."""

from dataclasses import replace

import numpy as np

from hloserve.hlo_tools.options import SessionOptions
from hloserve.models.resolve import resolve_bundle
from hloserve.runtime.execution.batch import BatchRow
from hloserve.runtime.execution.session import Session

OPTIONS = SessionOptions(max_num_batched_tokens=64, max_num_seqs=1, num_blocks=32)


def log_softmax(logits):
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def greedy(session, prompt, count):
    """Returns the next `count` tokens, and the log-probabilities `[count, vocab]` behind them."""
    config, tokens, done, logits = session.config, list(prompt), 0, []
    blocks = list(reversed(range(-(-(len(prompt) + count) // config.block_size))))
    while len(logits) < count:
        chunk = tokens[done : done + config.max_num_batched_tokens]
        is_last = done + len(chunk) == len(tokens)
        state = {"state_read": 1 if done else None, "state_writes": {done + len(chunk): 1}}
        row = BatchRow(chunk, done, blocks, int(is_last), **state)
        output = session.run([row])
        done += len(chunk)
        if is_last:
            logits.append(np.array(output)[0])
            tokens.append(int(logits[-1].argmax()))
    return tokens[len(prompt) :], log_softmax(np.stack(logits))


def last_logits(model, **options):
    """Returns the logits after a fixed prompt, and the closed session that made them."""
    with Session(resolve_bundle(str(model)), replace(OPTIONS, **options)) as session:
        return np.array(session.run([BatchRow(list(range(40, 63)), 0, [0], 1)]))[0], session


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
