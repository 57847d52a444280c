"""The Python API."""

import difflib
import functools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import fields, replace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from hloserve.common.cache import Holder
from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import DRAFT_FILE, ENCODING_FILE
from hloserve.hlo_tools.encoding import Encoding
from hloserve.hlo_tools.options import SessionOptions
from hloserve.models.resolve import resolve_bundle
from hloserve.runtime.engine.options import EngineOptions
from hloserve.runtime.requests.sampling_params import SamplingParams
from hloserve.serving.job_builder import JobBuilder
from hloserve.serving.prompt.encoder_input import EncoderInput
from hloserve.serving.prompt.messages import Message
from hloserve.serving.prompt.preparation import Lanes, Preparation
from hloserve.serving.prompt.prompts import Chat, Prompt
from hloserve.serving.prompt.text_model import TextModel
from hloserve.serving.reply.reader import Job
from hloserve.serving.reply.results import Choice, Result
from hloserve.serving.reply.stream import Observer, Stream
from hloserve.serving.reply.wakeups import Wakeups
from hloserve.serving.retrieval import Embedding, Retrieval, Score, Texts, cannot
from hloserve.serving.text.samples import with_samples
from hloserve.serving.text.tokenizer import Tokenizer
from hloserve.serving.tokenizer_view import TokenizerView

if TYPE_CHECKING:
    from hloserve.models.checkpoints.adapter_folders import Modules
    from hloserve.runtime.engine.encoder import Encoder
    from hloserve.runtime.engine.engine import Engine
    from hloserve.runtime.execution.session import Session

Prompts = Prompt | Sequence[Prompt]
Params = SamplingParams | Sequence[SamplingParams] | None
Priority = int | Sequence[int]  # a lower one runs sooner
Lora = str | Sequence[str | None] | None  # a name in `lora_modules`, or none for the base model


class LLM:
    """A model on its own engine. Calls from any number of threads or tasks are batched together.

    `model` is a Hugging Face id, a checkpoint folder or a bundle. `options` are the fields of
    `SessionOptions` and `EngineOptions`, which are also the command line's flags.
    """

    runner: "Engine | Encoder"
    _retrieval: Retrieval | None = None

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        revision: str | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        lora_modules: "Modules" = (),
        **options: Any,
    ) -> None:
        if lora_modules:
            from hloserve.models.checkpoints.adapter_folders import read_adapters

            options["lora_modules"] = read_adapters(lora_modules)
        session_options, engine_options = _split_options(options)
        engine_options.check_role(session_options.role)
        with Holder() as holder:  # of the cache's entries; it starts again if one is damaged
            holder.load(
                lambda: self._start(model, revision, chat_template, session_options, engine_options)
            )
            self._resources.enter_context(holder.pop_all())

    def _start(
        self,
        model: str | os.PathLike[str],
        revision: str | None,
        chat_template: str | os.PathLike[str] | None,
        session_options: SessionOptions,
        engine_options: EngineOptions,
    ) -> None:
        bundle = resolve_bundle(os.fspath(model), session_options.block_size, revision)
        self.bundle, session_options = bundle, with_samples(session_options, bundle)
        template = Path(chat_template).expanduser() if chat_template else None
        self._wakeups, self.lanes = Wakeups(), Lanes()
        if (bundle / ENCODING_FILE).exists():
            engine_options.check_for_encoder()
            self._start_encoder(bundle, template, session_options)
            return
        if draft := engine_options.draft_model:
            draft = resolve_bundle(os.fspath(draft))
            engine_options = replace(engine_options, draft_model=draft)
        with ExitStack() as stack, ThreadPoolExecutor(1) as pool:
            loading = pool.submit(TextModel.load, bundle, template)
            # JAX is imported only now, so that a bad option or model is reported at once.
            from hloserve.runtime.engine.engine import Engine
            from hloserve.runtime.execution.session import Session
            from hloserve.runtime.speculation.draft_model import draft_bytes

            reserved = draft_bytes(draft) if draft else 0
            if engine_options.speculative in ("auto", "mtp") and (bundle / DRAFT_FILE).is_file():
                reserved += draft_bytes(bundle, is_head=True)
            self.session = stack.enter_context(Session(bundle, session_options, reserved))
            text = loading.result()
            if draft and Tokenizer(draft).vocabulary() != text.tokenizer.vocabulary():
                raise HloserveError("draft_model has another tokenizer; use one of the same family")
            self.engine = stack.enter_context(Engine(self.session, engine_options))
            self._resources = stack.pop_all()
        self.config = config = self.session.config
        self.runner, self.session_options = self.engine, self.session.options
        self.tokenizer = text.tokenizer
        self.jobs = JobBuilder(
            text,
            config.vocab_size,
            config.max_model_len,
            config.max_tokens,
            pool_tokens=config.pool_tokens,
        )

    def _start_encoder(self, bundle: Path, template: Path | None, options: SessionOptions) -> None:
        encoding, text = Encoding.read(bundle), TextModel.load(bundle, template)
        if template and encoding.template_variables is None:
            raise HloserveError("chat_template is given, but this model uses none; leave it out")
        from hloserve.runtime.engine.encoder import Encoder
        from hloserve.runtime.execution.encoder_session import EncoderSession

        with ExitStack() as stack:
            session = stack.enter_context(EncoderSession(bundle, options))
            self.config, self.session_options = session.config, session.options
            length, self.tokenizer = self.config.max_model_len, text.tokenizer
            self.runner = encoder = stack.enter_context(Encoder(session))
            self._retrieval = Retrieval(encoder, EncoderInput(text, encoding, length))
            self._resources = stack.pop_all()
        self.jobs = JobBuilder(text, text.tokenizer.size, length, None, pool_tokens=length)

    # A model that generates has its own values for these two.
    @functools.cached_property
    def session(self) -> "Session":
        raise cannot("generate", self.config.result)

    @functools.cached_property
    def engine(self) -> "Engine":
        raise cannot("generate", self.config.result)

    @property
    def generates(self) -> bool:
        return self._retrieval is None

    def check_generates(self) -> None:
        if not self.generates:
            raise cannot("generate", self.config.result)

    def retrieval(self, verb: str) -> Retrieval:
        """The level below `embed` and `score`. `verb` is for the error of a model that has none."""
        if self._retrieval is None:
            raise cannot(verb, self.config.result)
        return self._retrieval

    def embed(
        self,
        prompts: Texts,
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[Embedding]:
        """One result a text, in order.

        `prompt_name` chooses one of the model's own prompts, such as "query". A text that is too
        long is refused, unless `truncate_prompt_tokens` is a length, or -1 for the model's.
        """
        pending = self.retrieval("embed").embed(
            prompts, prompt_name, dimensions, truncate_prompt_tokens, Preparation()
        )
        return [Embedding(*each) for each in pending.wait()]

    def score(
        self,
        queries: Texts,
        documents: Texts,
        *,
        prompt_name: str | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[Score]:
        """One result a document, for one query or for its own. An embedder gives the cosine."""
        pending = self.retrieval("score").score(
            queries, documents, prompt_name, truncate_prompt_tokens, Preparation()
        )
        return [Score(*each) for each in pending.wait()]

    def generate(
        self,
        prompts: Prompts,
        params: Params = None,
        *,
        cache_salt: str | None = None,
        priority: Priority = 0,
        lora: Lora = None,
        progress: bool = True,
        sampling_params: Params = None,
        use_tqdm: bool = True,
    ) -> list[Result]:
        """One result a prompt, in order. A batch shows a progress bar on a terminal.

        The last two are vLLM's names for `params` and `progress`.
        """
        params = _either(params, sampling_params)
        jobs = self._build(_batch(prompts), params, cache_salt, priority, lora, Preparation())
        with self.submit(jobs, whole=True) as stream:
            choices: Iterable[Choice] = stream
            if progress and use_tqdm and len(jobs) > 1 and sys.stderr.isatty():
                choices = _with_progress(stream, sum(job.request.params.n for job in jobs))
            return stream.results(choices)

    async def generate_async(
        self,
        prompts: Prompts,
        params: Params = None,
        *,
        cache_salt: str | None = None,
        priority: Priority = 0,
        lora: Lora = None,
    ) -> list[Result]:
        """As `generate`. Cancelling it stops all work for its requests."""
        batch = _batch(prompts)

        def start(preparation: Preparation) -> Stream:
            jobs = self._build(batch, params, cache_salt, priority, lora, preparation)
            return self.submit(jobs, whole=True, preparation=preparation)

        with await self.lanes.run(start) as stream:
            return stream.results([choice async for choice in stream])

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        params: Params = None,
        *,
        cache_salt: str | None = None,
        priority: Priority = 0,
        lora: Lora = None,
        progress: bool = True,
        sampling_params: Params = None,
        use_tqdm: bool = True,
        **chat_options: Any,
    ) -> list[Result]:
        """`generate` for one conversation or a list of them, with the other fields of `Chat`."""
        is_batch = bool(messages) and all(isinstance(item, list | tuple) for item in messages)
        conversations: Sequence[Any] = messages if is_batch else [messages]
        chats = [Chat(conversation, **chat_options) for conversation in conversations]
        params, progress = _either(params, sampling_params), progress and use_tqdm
        return self.generate(
            chats, params, cache_salt=cache_salt, priority=priority, lora=lora, progress=progress
        )

    def stream(
        self,
        prompts: Prompts,
        params: Params = None,
        *,
        cache_salt: str | None = None,
        priority: Priority = 0,
        lora: Lora = None,
    ) -> Stream:
        """Starts the replies, and returns their pieces for `for` or `async for`."""
        return self.submit(
            self._build(_batch(prompts), params, cache_salt, priority, lora, Preparation())
        )

    def submit(
        self,
        jobs: Sequence[Job],
        *,
        whole: bool = False,
        observer: Observer | None = None,
        preparation: Preparation | None = None,
    ) -> Stream:
        """Starts jobs from `self.jobs.build`: the level below the other methods."""
        stream = Stream(self.engine, self._wakeups, jobs, whole, observer)
        if preparation:  # its caller may leave before the stream reaches it
            preparation.on_abandon(stream.abort)
        return stream

    def get_tokenizer(self) -> TokenizerView:
        return TokenizerView(self.jobs)

    def close(self) -> None:
        """Aborts what is running, and frees the weights and the KV pool."""
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _build(
        self,
        batch: Sequence[Prompt],
        params: Params,
        cache_salt: str | None,
        priority: Priority,
        lora: Lora,
        preparation: Preparation,
    ) -> list[Job]:
        self.check_generates()
        each = params if isinstance(params, Sequence) else [params or SamplingParams()] * len(batch)
        if len(each) != len(batch) or not all(isinstance(item, SamplingParams) for item in each):
            raise HloserveError(f"params must be one SamplingParams, or a list of {len(batch)}")
        ranks = priority if isinstance(priority, Sequence) else [priority] * len(batch)
        if len(ranks) != len(batch):
            raise HloserveError(f"priority must be one whole number, or a list of {len(batch)}")
        loras = lora if isinstance(lora, list | tuple) else [lora] * len(batch)
        if len(loras) != len(batch):
            raise HloserveError(f"lora must be one name, or a list of {len(batch)}")
        build, jobs = functools.partial(self.jobs.build, preparation=preparation), []
        for index, prompt in enumerate(batch):
            try:
                job = build(prompt, each[index], cache_salt, priority=ranks[index])
                jobs.append(job.with_lora(loras[index]))
                self.engine.check(jobs[-1].request)
            except HloserveError as error:
                error.args = (f"prompts[{index}]: {error}",) if len(batch) > 1 else error.args
                raise
        return jobs


def _either(params: Params, sampling_params: Params) -> Params:
    if params is not None and sampling_params is not None:
        raise HloserveError("params and sampling_params are two names for one thing; give one")
    return sampling_params if params is None else params


def _batch(prompts: Any) -> list[Prompt]:
    """One prompt or many, as a list. Iterators are read here, once."""
    is_batch = isinstance(prompts, Iterable) and not isinstance(prompts, str | bytes | Mapping)
    batch = list(prompts) if is_batch else [prompts]
    if batch and isinstance(batch[0], Integral):
        return [batch]
    return [list(prompt) if isinstance(prompt, Iterator) else prompt for prompt in batch]


def _split_options(options: Mapping[str, Any]) -> tuple[SessionOptions, EngineOptions]:
    session, engine = ({f.name for f in fields(kind)} for kind in (SessionOptions, EngineOptions))
    for name in options.keys() - session - engine:
        close = difflib.get_close_matches(name, session | engine, n=1)
        raise HloserveError(f"LLM has no option {name}" + "".join(f"; use {c}" for c in close))
    chosen = {name: options[name] for name in engine & options.keys()}
    if chosen.get("kv_cache_dir"):
        chosen["kv_cache_dir"] = Path(chosen["kv_cache_dir"]).expanduser()
    session_options = SessionOptions(**{name: options[name] for name in session & options.keys()})
    return session_options, EngineOptions(**chosen)


def _with_progress(choices: Iterable[Choice], total: int) -> Iterable[Choice]:
    from rich.console import Console
    from rich.progress import track

    return track(choices, "Generating", total, console=Console(stderr=True), transient=True)
