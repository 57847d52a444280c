"""The tokenizer, under the names that programs written for vLLM use."""

from collections.abc import Mapping, Sequence
from typing import Any

from hloserve.common.errors import HloserveError
from hloserve.serving.job_builder import JobBuilder
from hloserve.serving.prompt.messages import Message
from hloserve.serving.prompt.preparation import Preparation
from hloserve.serving.prompt.prompts import Chat
from hloserve.serving.prompt.tools import Tool

_TENSOR_OPTIONS = {"return_tensors", "return_dict", "padding", "truncation", "max_length"}


class TokenizerView:
    """The most used part of transformers' tokenizer. Ids come as plain lists."""

    def __init__(self, jobs: JobBuilder) -> None:
        self._jobs, self._tokenizer = jobs, jobs.model.tokenizer
        named = self._tokenizer.named_tokens
        self.bos_token, self.eos_token = named.get("bos_token"), named.get("eos_token")
        self.bos_token_id = self._tokenizer.token_id(self.bos_token or "")
        self.eos_token_id = self._tokenizer.token_id(self.eos_token or "")

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        skipped = self._tokenizer.special_ids if skip_special_tokens else ()
        return self._tokenizer.decode([i for i in token_ids if i not in skipped])

    def convert_tokens_to_ids(self, tokens: str | Sequence[str]) -> Any:
        lookup = self._tokenizer.token_id
        return lookup(tokens) if isinstance(tokens, str) else list(map(lookup, tokens))

    def get_vocab(self) -> Mapping[str, int]:
        return self._tokenizer.vocabulary()

    def apply_chat_template(
        self,
        conversation: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        *,
        tokenize: bool = True,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> str | list[int]:
        """The prompt that `LLM.chat` uses. Only as ids does a typed control token stay text."""
        for name in variables.keys() & {"chat_template", *_TENSOR_OPTIONS}:
            if variables[name]:
                raise HloserveError(f"apply_chat_template does not support {name}; leave it out")
        chat = Chat(
            conversation,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template_kwargs=variables,
        )
        text = self._jobs.render(chat, Preparation()).text
        return self.encode(text, False) if tokenize else text.replace(self._tokenizer.breaker, "")
