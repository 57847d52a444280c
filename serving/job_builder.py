"""Turns a prompt and its parameters into a request for the engine."""

import functools
import reprlib
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from hloserve.common.errors import HloserveError
from hloserve.runtime.requests.request import Constraint, Request
from hloserve.runtime.requests.sampling_params import SamplingParams
from hloserve.serving.dialects.reasoning import Thinking
from hloserve.serving.grammar.structured_outputs import StructuredOutputs
from hloserve.serving.prompt.prompts import Chat, Prompt
from hloserve.serving.prompt.text_model import TextModel
from hloserve.serving.prompt.tools import ToolUse, plan_tool_use
from hloserve.serving.reply.reader import Job, ReplyText

if TYPE_CHECKING:  # Jinja and llguidance are imported by the first request that needs them
    from hloserve.serving.grammar.compiler import GrammarCompiler
    from hloserve.serving.prompt.chat_template import ChatTemplate


class JobBuilder:
    """Safe to share between threads."""

    def __init__(
        self, model: TextModel, vocab_size: int, max_model_len: int, max_tokens: int | None
    ) -> None:
        self.model = model
        self.max_model_len = max_model_len
        self.default_max_tokens = max_tokens or model.max_new_tokens
        self._vocab_size = vocab_size
        self._eos_ids = [token_id for token_id in model.eos_ids if token_id < vocab_size]
        self._template = functools.cache(self._compile_template)
        self._grammars: GrammarCompiler | None = None
        self._grammars_lock = threading.Lock()

    def build(
        self,
        prompt: Prompt,
        params: SamplingParams,
        cache_salt: str | None = None,
        add_special_tokens: bool | None = None,
    ) -> Job:
        token_ids, thinking, tools = self.encode(prompt, self.max_model_len, add_special_tokens)
        defaults = dict(self.model.sampling_defaults)
        if self.default_max_tokens:
            defaults["max_tokens"] = max(self.default_max_tokens, params.min_tokens)
        request = Request(
            token_ids,
            params.with_defaults(defaults),
            eos_token_ids=self._eos_ids,
            cache_salt=cache_salt,
            bad_word_ids=self._spellings(params.bad_words),
            make_constraint=self._constraint(params, tools, thinking),
        )
        hidden_ids = self.model.control_ids if params.skip_special_tokens else ()
        job = Job(request, self.model.tokenizer, hidden_ids, thinking, tools)
        if not params.stop:
            return job
        return replace(job, request=replace(request, make_stop_check=lambda _: ReplyText(job)))

    def encode(
        self, prompt: Prompt, limit: int, add_special_tokens: bool | None = None
    ) -> tuple[list[int], Thinking, ToolUse | None]:
        """A prompt's tokens, and what its reply may hold. Text far past `limit` is refused."""
        thinking, tools = Thinking.OVER, None
        if isinstance(prompt, Chat):
            has_own = bool(prompt.tools) and "tool_use" in self.model.templates
            template = self._template("tool_use" if has_own else "default")
            tools = plan_tool_use(
                prompt.tools, prompt.tool_choice, prompt.parallel_tool_calls, template.tool_style
            )
            rendered = template.render(prompt)
            text, thinking = rendered.text, rendered.thinking
        elif isinstance(prompt, str):
            text = prompt
        elif isinstance(prompt, Iterable) and not isinstance(prompt, bytes | Mapping):
            return list(prompt), thinking, tools
        else:
            raise HloserveError(f"prompt is {reprlib.repr(prompt)}; give text, ids or a Chat")
        if not text:
            raise HloserveError("prompt is empty; give some text")
        if self.model.tokenizer.is_far_over(text, limit):
            raise HloserveError(
                f"prompt has over {limit:,} tokens, but max_model_len is {self.max_model_len:,}; "
                "shorten it or raise --max_model_len"
            )
        if add_special_tokens is None:
            add_special_tokens = not isinstance(prompt, Chat)  # a template writes its own
        token_ids = self.model.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        return token_ids, thinking, tools

    def _compile_template(self, name: str) -> "ChatTemplate":
        from hloserve.serving.prompt.chat_template import ChatTemplate

        if name not in self.model.templates:
            raise HloserveError(
                "the model has no chat template, so it cannot take messages; send a plain prompt, "
                "or give a template with --chat_template=FILE"
            )
        return ChatTemplate(self.model.templates[name], self.model.tokenizer)

    def _spellings(self, words: Iterable[str]) -> list[list[int]]:
        """A word has other tokens after a space."""
        texts = {text for word in words for text in (word, word.lstrip(), " " + word.lstrip())}
        encode = self.model.tokenizer.encode
        kept = sorted(text for text in texts if text.strip() or text in words)
        return [encode(text, add_special_tokens=False) for text in kept]

    def _constraint(
        self, params: SamplingParams, tools: ToolUse | None, thinking: Thinking
    ) -> Callable[[int], Constraint] | None:
        asked = params.structured_outputs
        if asked is None and not (tools and tools.enforced):
            return None
        from hloserve.serving.grammar.compiler import GrammarCompiler, reply_grammar

        grammar = reply_grammar(
            None if asked is None else StructuredOutputs.of(asked), tools, thinking
        )
        with self._grammars_lock:
            self._grammars = self._grammars or GrammarCompiler(
                self.model.tokenizer, self._vocab_size, self._eos_ids, self.model.control_ids
            )
        start = self._grammars.compile(grammar)
        return lambda _: start.fork()
