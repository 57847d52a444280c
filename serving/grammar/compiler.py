"""Compiles what a reply must look like into token masks, with llguidance."""

import json
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import llguidance
import numpy as np

from hloserve.common.errors import HloserveError
from hloserve.serving import limits
from hloserve.serving.dialects.reasoning import THINK_CLOSE, THINK_OPEN, Thinking
from hloserve.serving.grammar.structured_outputs import StructuredOutputs
from hloserve.serving.grammar.trial import first_line, try_grammar
from hloserve.serving.prompt.preparation import NewGrammar, Preparation
from hloserve.serving.prompt.tools import ToolUse
from hloserve.serving.text.tokenizer import Tokenizer

# JSON comes on one line. Given free whitespace, small models write it until max_tokens.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_THOUGHT = f"thought[lazy]: /(?s:.*)/ {json.dumps(THINK_CLOSE)}"
_BEFORE_ANSWER = {
    Thinking.POSSIBLE: rf"({json.dumps(THINK_OPEN)} thought /\n{{0,2}}/)?",
    Thinking.OPEN: r"thought /\n{0,2}/",
    Thinking.OVER: "",
}
_CACHED_GRAMMARS = 32
_REFUSAL = "the schema or grammar cannot be enforced"


def reply_grammar(
    structure: StructuredOutputs | None, tools: ToolUse | None, thinking: Thinking
) -> str:
    """A grammar for free reasoning, then an answer of the given structure or calls to the tools."""
    parts: dict[str, dict[str, Any]] = {}
    rules = [_THOUGHT]
    answers = []
    if structure is not None and not (tools and tools.required):
        parts["answer"] = _structure(structure)
        answers.append("@answer")
    if tools is not None:
        parts |= {f"tool{i}": _schema(schema) for i, schema in enumerate(tools.schemas.values())}
        rules += _call_rules(tools)
        answers.append("calls" if answers or tools.required else "text_or_calls")
    rules.append(f"start: {_BEFORE_ANSWER[thinking]} ({' | '.join(answers)})")
    named = [{"name": name, **part} for name, part in parts.items()]
    try:
        grammar = json.dumps({"grammars": [{"lark_grammar": "\n".join(rules)}, *named]})
    except (TypeError, RecursionError) as error:
        raise HloserveError(f"the schema is not JSON: {error}") from None
    if len(grammar) > limits.MAX_GRAMMAR_CHARS:
        raise HloserveError(
            f"the schema or grammar has {len(grammar):,} characters, but the limit is "
            f"{limits.MAX_GRAMMAR_CHARS:,}"
        )
    return grammar


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _call_rules(tools: ToolUse) -> list[str]:
    key, opening, closing = tools.style.key, tools.style.opening, tools.style.closing
    headers = [f'{{"name": {_literal(name)}, "{key}": ' for name in tools.schemas]
    objects = " | ".join(f"{_literal(header)} @tool{i}" for i, header in enumerate(headers))
    rules = [f'object: ({objects}) "}}"']
    if not opening:  # these templates take one call a turn
        return [*rules, "calls: object", r"text_or_calls: calls | /\s*[^{\s](?s:.*)/"]
    return [
        *rules,
        rf'call: "\n" object "\n" {_literal(closing)}',
        rf'more: "\n" {_literal(opening)} call',
        f"first: call {'more*' if tools.parallel else ''}",
        f"calls: {_literal(opening)} first",
        f"lead[lazy]: TEXT {_literal(opening)}",
        "TEXT: /(?s:.*)/",
        "text_or_calls: lead first | TEXT",
    ]


def _schema(schema: Mapping[str, Any]) -> dict[str, Any]:
    return {"json_schema": {"x-guidance": _JSON_LAYOUT, **schema}}


def _structure(structure: StructuredOutputs) -> dict[str, Any]:
    if structure.regex is not None:
        return {"lark_grammar": f"start: /{llguidance.regex_to_lark(structure.regex, '')}/"}
    if structure.choice is not None:
        return {"lark_grammar": "start: ANY\nANY: " + " | ".join(map(_literal, structure.choice))}
    if structure.grammar is not None:
        return {"lark_grammar": structure.grammar}
    return _schema(structure.schema())


class Matcher:
    """One choice's progress through a grammar: the engine's `Constraint`."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def fork(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy())

    def allowed_tokens(self) -> np.ndarray:
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise HloserveError(f"{_REFUSAL}: {first_line(self._matcher.get_error())}")
        return np.frombuffer(mask, np.int32)

    def accept(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)


class _Vocabulary:
    """The tokenizer as llguidance wants it."""

    bos_token_id = None

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, eos_id: int, control_ids: Collection[int]
    ) -> None:
        self._tokenizer = tokenizer
        self.tokens = [tokenizer.spell(token_id) for token_id in range(vocab_size)]
        self.eos_token_id = eos_id
        self.special_token_ids = [token_id for token_id in control_ids if token_id < vocab_size]
        self._texts = [b"" if i in control_ids else data for i, data in enumerate(self.tokens)]
        self._byte_ids = {data[0]: i for i, data in enumerate(self._texts) if len(data) == 1}

    def __call__(self, text: str) -> list[int]:
        """Tokens for text that a grammar forces. They must spell it exactly, and as text."""
        token_ids, data = self._tokenizer.encode_part(text), text.encode()
        if b"".join(self._texts[i] for i in token_ids if i < len(self._texts)) == data:
            return token_ids
        return [self._byte_ids[byte] for byte in data]


class GrammarCompiler:
    """Compiles grammars for one vocabulary. No grammar lets a control token through as text."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        eos_ids: Sequence[int],
        control_ids: Collection[int],
    ) -> None:
        if not eos_ids:
            raise HloserveError("structured output needs an eos_token_id, and the model has none")
        self._make_vocabulary = lambda: llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(
                _Vocabulary(tokenizer, vocab_size, eos_ids[0], {*control_ids, *eos_ids})
            ),
            eos_token=list(eos_ids),
        )
        self._vocabulary: llguidance.LLTokenizer | None = None
        self._vocabulary_lock, self._cache_lock = threading.Lock(), threading.Lock()
        self._cache: dict[str, Matcher] = {}  # the latest used comes last

    def compile(self, grammar: str, preparation: Preparation) -> Matcher:
        """The matcher at the grammar's start. It is shared, so use only its forks."""
        with self._cache_lock:
            cached = self._cache.get(grammar)
        matcher = cached or self._compile(grammar, preparation)
        with self._cache_lock:
            self._cache.pop(grammar, None)
            self._cache[grammar] = matcher
            if len(self._cache) > _CACHED_GRAMMARS:
                del self._cache[next(iter(self._cache))]
        return matcher

    def _compile(self, grammar: str, preparation: Preparation) -> Matcher:
        if not preparation.may_compile:
            raise NewGrammar
        try:
            grammar = try_grammar(grammar, preparation.on_abandon)
        except ValueError as error:
            raise HloserveError(f"{_REFUSAL}: {error}") from None
        preparation.check_wanted()
        with self._vocabulary_lock:
            words = self._vocabulary = self._vocabulary or self._make_vocabulary()
        quiet = llguidance.LLParserLimits(verbose_errors=False)
        matcher = Matcher(llguidance.LLMatcher(words, grammar, log_level=0, limits=quiet))
        matcher.allowed_tokens()  # some faults show only now, and must be refusals
        return matcher
