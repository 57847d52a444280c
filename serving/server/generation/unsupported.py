"""Fields of other servers that would change the result, and so cannot be ignored."""

from collections.abc import Mapping
from typing import Any

from hloserve.common.errors import HloserveError

# Each has the values that change nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "chat_template": (),
    "ebnf": (),
    "function_call": ("none",),
    "functions": ([],),
    "guided_whitespace_pattern": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "lora_path": (),
    "mirostat": (0,),
    "modalities": (["text"],),
    "moderation": (),
    "no_stop_trim": (False,),
    "prompt_embeds": (),
    "regex": (),
    "repeat_last_n": (-1,),
    "repetition_detection": (),
    "return_hidden_states": (False,),
    "separate_reasoning": (True,),
    "structural_tag": (),
    "suffix": ("",),
    "top_a": (0,),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "vllm_xargs": ({},),
    "web_search_options": (),
}
# For the protocols whose response is one message, with no place for these.
UNSUPPORTED_FOR_ONE_MESSAGE = UNSUPPORTED | {
    "add_generation_prompt": (True,),
    "best_of": (1,),
    "continue_final_message": (False,),
    "echo": (False,),
    "include_reasoning": (True,),
    "logprobs": (False,),
    "n": (1,),
    "prompt_logprobs": (),
    "return_token_ids": (False,),
    "top_logprobs": (0,),
}


def refuse_unsupported(fields: Mapping[str, Any], table: Mapping[str, tuple[Any, ...]]) -> None:
    for name, harmless in table.items():
        if name in fields and fields[name] not in harmless:
            raise HloserveError(f"{name} is not supported; leave it out")
