"""Gathers the tokenizer, templates and generation settings that a bundle takes along."""

import json
from pathlib import Path

from hloserve.common.errors import HloserveError
from hloserve.common.text_files import read_json, read_settings, read_text
from hloserve.models.checkpoints.layout import (
    CONFIG_FILE,
    GENERATION_FILE,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
    TOKENIZER_SOURCES,
)

# The tokenizer class that transformers takes for a `model_type`, whichever the files name...
_FORCED_CLASSES = {
    "Qwen2Tokenizer": "qwen2",
    "Qwen3_5Tokenizer": "qwen3_5 qwen3_5_moe qwen3_5_moe_text",
    "TokenizersBackend": (
        "ernie4_5 ernie4_5_moe flex_olmo glm glm4 glm4_moe glm4_moe_lite gpt_bigcode granite "
        "granitemoe granitemoehybrid granitemoeshared internlm3 jamba minicpm3 minimax_m2 "
        "ministral ministral3 mistral mixtral nemotron olmo2 olmo3 phi3 phimoe stablelm"
    ),
}
# ...and the one that it takes if they name none.
_DEFAULT_CLASSES = {
    "CohereTokenizer": "cohere cohere2",
    "GemmaTokenizer": "gemma gemma2 gemma3 gemma3_text gemma3n gemma3n_text recurrent_gemma",
    "GPT2Tokenizer": "codegen dbrx gpt2 gpt_neo gptj opt phi starcoder2",
    "GPTNeoXTokenizer": "falcon_mamba gpt_neox mamba mamba2 mpt olmo olmoe rwkv",
    "Qwen2Tokenizer": "qwen2_moe qwen3 qwen3_moe qwen3_next qwen3_vl",
    "Qwen3_5Tokenizer": "qwen3_5_text",
}


def read_text_files(source: Path) -> dict[str, str]:
    """Returns the tokenizer, template and generation files that a bundle takes from `source`."""
    if not (source / TOKENIZER_FILE).exists():
        raise HloserveError(
            f"{source} has no {TOKENIZER_FILE}; copy the base model's, or make it with "
            "transformers: AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
        )
    paths = {
        name: source / old for old, name in TOKENIZER_SOURCES.items() if (source / old).exists()
    }
    texts = {name: read_text(path) for name, path in paths.items()}
    for path in paths.values():
        if path.suffix == ".json":
            read_json(path)  # so that the error names the user's file, not our copy
    texts[TOKENIZER_CONFIG_FILE] = _tokenizer_config(source)
    return texts | {GENERATION_FILE: _generation_config(source)}


def _tokenizer_config(source: Path) -> str:
    """A bundle has no config.json, so what that says about the tokenizer's class is put here."""
    path, config = source / TOKENIZER_CONFIG_FILE, read_settings(source / CONFIG_FILE)
    settings = read_json(path) if path.exists() else {}
    forced, default = (
        next((name for name in table if config.get("model_type") in table[name].split()), None)
        for table in (_FORCED_CLASSES, _DEFAULT_CLASSES)
    )
    named = settings.get("tokenizer_class") or config.get("tokenizer_class")
    if chosen := forced or named or default:
        settings["tokenizer_class"] = chosen
    return json.dumps(settings, indent=2) + "\n"


def _generation_config(source: Path) -> str:
    paths = [source / GENERATION_FILE, source / CONFIG_FILE]
    settings = read_json(paths[0]) if paths[0].exists() else {}
    for path in paths:
        fields = read_json(path) if path.exists() else {}
        eos = fields.get("eos_token_id")
        if eos is None and isinstance(text := fields.get("text_config"), dict):
            eos = text.get("eos_token_id")
        if eos is not None and eos != []:
            ids = eos if isinstance(eos, list) else [eos]
            if not all(type(token) is int and token >= 0 for token in ids):
                raise HloserveError(
                    f"{path}: eos_token_id is {eos!r}; it must be a token id or a list of them"
                )
            settings["eos_token_id"] = eos
            break
    return json.dumps(settings, indent=2, sort_keys=True) + "\n"
