"""Compiles what a reply must look like into token masks, with llguidance."""

import threading
from collections.abc import Collection, Sequence
from contextlib import suppress

import llguidance
import numpy as np

from hloserve.common.errors import HloserveError
from hloserve.serving.dialects.reply_parser import ToolUse
from hloserve.serving.grammar.reply_grammar import loosenings, reply_grammar
from hloserve.serving.grammar.structured_outputs import StructuredOutputs
from hloserve.serving.grammar.trial import Trials, first_line
from hloserve.serving.prompt.preparation import NewGrammar, Preparation
from hloserve.serving.prompt.prompts import ChatPrompt
from hloserve.serving.text.tokenizer import Tokenizer

_CACHED_GRAMMARS = 32
_REFUSAL = "the schema or grammar cannot be enforced"


class Matcher:
    """One choice's progress through a grammar: the engine's `Constraint`."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def fork(self) -> Matcher:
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
        self._trials = Trials()
        self._cache: dict[str, Matcher | str] = {}  # or why not; the latest used comes last

    def compile_reply(
        self, structure: StructuredOutputs | None, prompt: ChatPrompt, preparation: Preparation
    ) -> Matcher:
        """Tools that are not strict are enforced as far as they can be, and never refused."""

        def attempt(tools: ToolUse | None) -> Matcher:
            grammar = reply_grammar(structure, tools, prompt.dialect, prompt.thinking)
            return self.compile(grammar, preparation)

        *tighter, loosest = loosenings(prompt.tools)
        for tools in tighter:
            with suppress(HloserveError):
                return attempt(tools)
        return attempt(loosest)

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
        if isinstance(matcher, str):
            raise HloserveError(f"{_REFUSAL}: {matcher}")
        return matcher

    def _compile(self, grammar: str, preparation: Preparation) -> Matcher | str:
        if not preparation.may_be_slow:
            raise NewGrammar
        try:
            grammar = self._trials.run(grammar, preparation.on_abandon)
        except ValueError as error:
            preparation.check_wanted()  # a trial that was ended says nothing of the grammar
            return str(error) or "it is not valid"
        preparation.check_wanted()
        with self._vocabulary_lock:
            words = self._vocabulary = self._vocabulary or self._make_vocabulary()
        quiet = llguidance.LLParserLimits(verbose_errors=False)
        matcher = Matcher(llguidance.LLMatcher(words, grammar, log_level=0, limits=quiet))
        matcher.allowed_tokens()  # some faults show only now, and must be refusals
        return matcher
