"""Gathers the tokenizer, templates and generation settings that a bundle takes along."""

import json
from pathlib import Path

from hloserve.common.errors import HloserveError
from hloserve.common.text_files import read_json, read_text
from hloserve.models.checkpoints.layout import (
    CONFIG_FILE,
    GENERATION_FILE,
    TOKENIZER_FILE,
    TOKENIZER_FILES,
)


def read_text_files(source: Path) -> dict[str, str]:
    """Returns the tokenizer, template and generation files that a bundle takes from `source`."""
    if not (source / TOKENIZER_FILE).exists():
        raise HloserveError(
            f"{source} has no {TOKENIZER_FILE}; copy the base model's, or make it with "
            "transformers: AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
        )
    texts = {name: read_text(source / name) for name in TOKENIZER_FILES if (source / name).exists()}
    for name in texts:
        if name.endswith(".json"):
            read_json(source / name)  # so that the error names the user's file, not our copy
    return texts | {GENERATION_FILE: _generation_config(source)}


def _generation_config(source: Path) -> str:
    paths = [source / GENERATION_FILE, source / CONFIG_FILE]
    settings = read_json(paths[0]) if paths[0].exists() else {}
    for path in paths:
        eos = read_json(path).get("eos_token_id") if path.exists() else None
        if eos is not None and eos != []:
            ids = eos if isinstance(eos, list) else [eos]
            if not all(type(token) is int and token >= 0 for token in ids):
                raise HloserveError(
                    f"{path}: eos_token_id is {eos!r}; it must be a token id or a list of them"
                )
            settings["eos_token_id"] = eos
            break
    return json.dumps(settings, indent=2, sort_keys=True) + "\n"
