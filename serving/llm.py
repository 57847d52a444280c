"""The Python API."""

import os
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

from hloserve.common.cache import Holder
from hloserve.common.errors import HloserveError
from hloserve.common.paths import user_path
from hloserve.models.resolve import resolve_bundle
from hloserve.serving.generation import Generation, Lora, Params, Priority, Prompts, as_batch
from hloserve.serving.prompt.messages import Message
from hloserve.serving.prompt.preparation import Lanes, Preparation
from hloserve.serving.prompt.prompts import Chat
from hloserve.serving.reply.reader import Job
from hloserve.serving.reply.results import Choice, Result
from hloserve.serving.reply.stream import Observer, Stream
from hloserve.serving.retrieval import Embedding, Retrieval, Score, Texts, cannot
from hloserve.serving.startup import Started, split_options, start
from hloserve.serving.tokenizer_view import TokenizerView

if TYPE_CHECKING:
    from hloserve.models.checkpoints.adapter_folders import Modules
    from hloserve.runtime.engine.engine import Engine
    from hloserve.runtime.execution.session import Session


class LLM:
    """A model on its own engine. Calls from any number of threads or tasks are batched together.

    `model` is a Hugging Face id, a checkpoint folder, a GGUF file or a bundle. `options` are the
    fields of `SessionOptions`, `EngineOptions` and `ImageOptions`, which are also flags.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        revision: str | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        lora_modules: "Modules" = (),  # noqa: UP037 (`inspect.signature` would evaluate it)
        **options: Any,
    ) -> None:
        if lora_modules:
            from hloserve.models.checkpoints.adapter_folders import read_adapters

            options["lora_modules"] = read_adapters(lora_modules)
        chosen = split_options(options)
        chosen.engine.check_role(chosen.session.role)
        template = user_path(chat_template) if chat_template else None

        def load() -> Started:
            bundle = resolve_bundle(os.fspath(model), chosen.session.block_size, revision)
            return start(bundle, template, chosen)

        with Holder() as holder:  # of the cache's entries; it starts again if one is damaged
            started = holder.load(load)
            started.resources.enter_context(holder.pop_all())
        self._work, self._resources = started.work, started.resources
        self.bundle, self.session_options = started.bundle, started.options
        self.runner, self.config = started.runner, started.runner.config
        self.jobs, self.tokenizer, self.lanes = started.jobs, started.jobs.model.tokenizer, Lanes()

    @property
    def generates(self) -> bool:
        return isinstance(self._work, Generation)

    @property
    def lora_names(self) -> list[str]:
        return [adapter.name for adapter in self.session_options.lora_modules]

    @property
    def session(self) -> Session:
        return self.generation().session

    @property
    def engine(self) -> Engine:
        return self.generation().engine

    def generation(self) -> Generation:
        """The level below `generate` and `stream`."""
        if not isinstance(self._work, Generation):
            raise cannot("generate", self.config.result)
        return self._work

    def check_generates(self) -> None:
        self.generation()

    def retrieval(self, verb: str) -> Retrieval:
        """The level below `embed` and `score`. `verb` is for the error of a model that has none."""
        if not isinstance(self._work, Retrieval):
            raise cannot(verb, self.config.result)
        return self._work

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
        batch = as_batch(prompts)
        jobs = self.generation().build(batch, params, cache_salt, priority, lora, Preparation())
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
        batch = as_batch(prompts)

        def begin(preparation: Preparation) -> Stream:
            jobs = self.generation().build(batch, params, cache_salt, priority, lora, preparation)
            return self.submit(jobs, whole=True, preparation=preparation)

        with await self.lanes.run(begin) as stream:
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
        batch = as_batch(prompts)
        return self.submit(
            self.generation().build(batch, params, cache_salt, priority, lora, Preparation())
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
        return self.generation().submit(jobs, whole, observer, preparation)

    def get_tokenizer(self) -> TokenizerView:
        return TokenizerView(self.jobs)

    def close(self) -> None:
        """Aborts what is running, and frees the weights and the KV pool."""
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _either(params: Params, sampling_params: Params) -> Params:
    if params is not None and sampling_params is not None:
        raise HloserveError("params and sampling_params are two names for one thing; give one")
    return sampling_params if params is None else params


def _with_progress(choices: Iterable[Choice], total: int) -> Iterable[Choice]:
    from rich.console import Console
    from rich.progress import track

    return track(choices, "Generating", total, console=Console(stderr=True), transient=True)
