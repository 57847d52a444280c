"""Renders a model's chat template in a sandbox, and keeps the user's text from becoming control."""

import datetime
import json
import secrets
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from hloserve.common.errors import HloserveError
from hloserve.serving import limits
from hloserve.serving.dialects.reasoning import THINK_CLOSE, THINK_OPEN, Thinking
from hloserve.serving.dialects.tool_style import ToolStyle
from hloserve.serving.prompt.messages import normalize_messages
from hloserve.serving.prompt.prompts import Chat
from hloserve.serving.prompt.text_model import REPLY_TAGS
from hloserve.serving.text.tokenizer import Tokenizer

_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")


@dataclass(frozen=True)
class ChatPrompt:
    text: str  # for `Tokenizer.encode` only: it may hold the tokenizer's breaker
    thinking: Thinking


class ChatTemplate:
    """One template, with the conventions for tools and reasoning that its source shows."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self._source = source
        self._tokenizer = tokenizer
        self._template = _compile(source)
        self.tool_style = ToolStyle.of_template(source)
        controls = {
            token
            for token_id, token in tokenizer.added_tokens.items()
            if token_id in tokenizer.special_ids or (token in source and not token.isspace())
        }
        self._controls = sorted(token for token in controls - REPLY_TAGS if len(token) > 1)
        self._folded = set(map(tokenizer.fold, self._controls))
        self._control_starts = {token[:n] for token in self._folded for n in range(1, len(token))}
        self._first_chars = {token[0] for token in self._folded}
        self._longest = max(map(len, self._folded), default=0)

    def render(self, chat: Chat, check_wanted: Callable[[], None] = lambda: None) -> ChatPrompt:
        """`check_wanted` is called as the work goes on, and raises to stop it."""
        variables = chat.chat_template_kwargs or {}
        if not isinstance(variables, Mapping) or variables.keys() & _OWN_VARIABLES:
            own = ", ".join(_OWN_VARIABLES)
            raise HloserveError(f"chat_template_kwargs must be an object that sets none of {own}")
        messages = normalize_messages(chat.messages, "developer" in self._source)
        limits.check_values(
            "messages, tools and chat_template_kwargs", [*messages, chat.tools, variables]
        )
        messages, tools, variables = self._as_text([messages, chat.tools, variables], check_wanted)
        end_mark = secrets.token_hex(16)
        if chat.continue_final_message:
            messages[-1]["content"] += end_mark + " "  # the space shows whether the template trims
        context = {"documents": None, **self._tokenizer.named_tokens, **variables}
        context |= {
            "messages": messages,
            "tools": tools or None,
            "add_generation_prompt": chat.add_generation_prompt and not chat.continue_final_message,
        }
        pieces = []
        for piece in self._pieces(context):
            check_wanted()
            pieces.append(piece)
        text = self._without_idle_breakers("".join(pieces))
        if not chat.continue_final_message:
            return ChatPrompt(text, self._thinking_after(text))
        text, found, rest = text.rpartition(end_mark)
        if not found:
            raise HloserveError("continue_final_message: the chat template drops the last message")
        begun = messages[-1]["content"]
        is_open = THINK_CLOSE in self._source and THINK_OPEN in begun and THINK_CLOSE not in begun
        return ChatPrompt(
            text if rest.startswith(" ") else text.rstrip(),
            Thinking.OPEN if is_open else Thinking.OVER,
        )

    def _pieces(self, context: Mapping[str, Any]) -> Iterator[str]:
        try:
            yield from self._template.generate(context)
        except Exception as error:  # a template is foreign code, and may raise anything
            reason = str(error).replace(self._tokenizer.breaker, "")
            raise HloserveError(f"the chat template refused the messages: {reason:.300}") from None

    def _without_idle_breakers(self, text: str) -> str:
        """A breaker changes how some tokenizers find added tokens, so it stays only if needed."""
        if self._tokenizer.breaker not in text:
            return text
        plain = text.replace(self._tokenizer.breaker, "")
        folded, fold = self._tokenizer.fold(plain), self._tokenizer.fold
        is_safe = all(folded.count(fold(token)) == text.count(token) for token in self._controls)
        return plain if is_safe else text

    def _thinking_after(self, prompt: str) -> Thinking:
        end = prompt.rstrip()
        if end.endswith(THINK_OPEN):
            return Thinking.OPEN
        if end.endswith(THINK_CLOSE) or THINK_CLOSE not in self._source:
            return Thinking.OVER
        return Thinking.POSSIBLE

    def _as_text(self, value: Any, check_wanted: Callable[[], None]) -> Any:
        """A copy of JSON-like data in which no string spells a control token."""
        if isinstance(value, str):
            check_wanted()
            return self._break_controls(value)
        if isinstance(value, Mapping):
            return dict(self._as_text(list(value.items()), check_wanted))
        if isinstance(value, list | tuple):
            return [self._as_text(item, check_wanted) for item in value]
        return value

    def _break_controls(self, text: str) -> str:
        folded = self._tokenizer.fold(text)
        if not any(char in folded for char in self._first_chars):
            return text
        breaker, end = self._tokenizer.breaker, folded.rstrip()[-self._longest :]
        spells_one = any(token in folded for token in self._folded)
        if spells_one:
            for token in self._controls:
                text = text.replace(token, token[0] + breaker + token[1:])
        # Half a token at the end could be finished by the next string that the template writes.
        # And with a breaker anywhere, what only normalizes into a token stays text too.
        if spells_one or any(end[i:] in self._control_starts for i in range(len(end))):
            kept = text.rstrip()
            return kept + breaker + text[len(kept) :]
        return text


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which models were not trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise HloserveError(f"line {error.lineno} of the chat template: {error.message}") from None
