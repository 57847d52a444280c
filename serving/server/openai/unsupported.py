"""Fields of other servers that would change the result, and so cannot be ignored."""

from collections.abc import Mapping
from typing import Any

from hloserve.common.errors import HloserveError

# Each has the values that change nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "chat_template": (),
    "ebnf": (),
    "function_call": ("none",),
    "functions": ([],),
    "grammar": ("",),
    "guided_whitespace_pattern": (),
    "json_schema": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "lora_path": (),
    "max_new_tokens": (),
    "mirostat": (0,),
    "modalities": (["text"],),
    "moderation": (),
    "n_predict": (-1,),
    "no_stop_trim": (False,),
    "prompt_embeds": (),
    "reasoning_budget": (-1,),
    "regex": (),
    "repeat_penalty": (1,),
    "repetition_detection": (),
    "return_hidden_states": (False,),
    "separate_reasoning": (True,),
    "structural_tag": (),
    "suffix": ("",),
    "thinking_budget": (-1,),
    "thinking_token_budget": (),
    "top_a": (0,),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "vllm_xargs": ({},),
    "web_search_options": (),
}


def refuse_unsupported(fields: Mapping[str, Any]) -> None:
    for name, harmless in _UNSUPPORTED.items():
        if name in fields and fields[name] not in harmless:
            raise HloserveError(f"{name} is not supported; leave it out")
