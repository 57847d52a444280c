"""A tiny random model that also knows a few replies by heart, each set off by a cue character."""

import json
from itertools import pairwise

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.checkpoints import END_OF_TURN, VOCAB_SIZE, write_checkpoint, write_json
from tests.serving.templates import TAGGED

THINK, CALL, WIDE = "\x01", "\x02", "\x03"
THOUGHT, ANSWER = "Look: 1+1 is two", "It is 2. END IS near, END OF story"
WIDE_TEXT = "Hi 😀中!"

# A string or bytes is a new token. A token has one successor, so none comes twice.
SCRIPTS = {
    THINK: [259, "\nLook:", " 1+1", " is two\n", 260, "\n\nIt is", " 2. EN", "D IS", " near, E"],
    CALL: [
        "Sure.\n",
        261,
        '\n{"name": "wea',
        'ther", "arguments": {"ci',
        'ty": "北京"',
        "}}\n",
        262,
    ],
    WIDE: [b"Hi \xf0", b"\x9f\x98", b"\x80\xe4", b"\xb8\xad!"],
}
SCRIPTS[THINK] += ["ND ", "OF st", "ory"]
SCRIPTS[CALL] += ["\n<tool_", 'call>{"name": "clock", "argu', 'ments": {}}</tool_call>']

_RANDOM_DIMS, _SCRIPT_DIMS = 64, 32


def write_scripted_checkpoint(folder):
    """Each scripted token has a dimension of its own, which no layer writes to."""
    sizes = {"vocab_size": VOCAB_SIZE + 32, "hidden_size": _RANDOM_DIMS + _SCRIPT_DIMS}
    write_checkpoint(folder, tie_word_embeddings=False, torch_dtype="float32", **sizes)
    weights = {k: v.copy() for k, v in load_file(folder / "model.safetensors").items()}
    embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    embedding[:, _RANDOM_DIMS:] = head[:, _RANDOM_DIMS:] = 0
    for name, weight in weights.items():
        if "o_proj" in name or "down_proj" in name:
            weight[_RANDOM_DIMS:] = 0

    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    letters = {byte: letter for letter, byte in vocab.items()}
    vocab |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}

    def token_id(piece):
        if isinstance(piece, int):
            return piece
        data = piece.encode() if isinstance(piece, str) else piece
        return vocab.setdefault("".join(letters[byte] for byte in data), len(vocab))

    chains = [[*map(token_id, [cue, *script]), END_OF_TURN] for cue, script in SCRIPTS.items()]
    links = [link for chain in chains for link in pairwise(chain)]
    for dim, (token, successor) in enumerate(links, _RANDOM_DIMS):
        embedding[token] = 1000 * np.eye(sizes["hidden_size"])[dim]
        head[successor, dim] = 10
        head[token, :_RANDOM_DIMS] = 0  # so that random text seldom falls into a script

    save_file(weights, folder / "model.safetensors")
    write_json(folder / "tokenizer.json", tokenizer)
    write_json(folder / "tokenizer_config.json", {"chat_template": TAGGED})
    return folder
