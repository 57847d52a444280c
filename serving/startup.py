"""Starts a bundle on the kind of engine that it needs.

JAX is imported late, so that a bad option or model is reported at once.
"""

import difflib
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from hloserve.common.errors import HloserveError
from hloserve.common.paths import user_path
from hloserve.hlo_tools.contract import DRAFT_FILE, ENCODING_FILE
from hloserve.hlo_tools.encoding import Encoding
from hloserve.hlo_tools.options import SessionOptions
from hloserve.models.resolve import resolve_bundle
from hloserve.runtime.engine.options import EngineOptions
from hloserve.serving.generation import Generation
from hloserve.serving.images.options import ImageOptions
from hloserve.serving.job_builder import JobBuilder
from hloserve.serving.prompt.encoder_input import EncoderInput
from hloserve.serving.prompt.text_model import TextModel
from hloserve.serving.retrieval import Retrieval
from hloserve.serving.text.samples import with_samples
from hloserve.serving.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from hloserve.runtime.engine.runner import Runner


@dataclass(frozen=True)
class Started:
    bundle: Path
    options: SessionOptions  # with the platform and all else that the session chose
    runner: Runner
    jobs: JobBuilder
    work: Generation | Retrieval
    resources: ExitStack


class Options(NamedTuple):
    session: SessionOptions
    engine: EngineOptions
    images: ImageOptions


def split_options(options: Mapping[str, Any]) -> Options:
    kinds: tuple[Any, ...] = SessionOptions, EngineOptions, ImageOptions
    known = {each.name: kind for kind in kinds for each in fields(kind)}
    for name in options.keys() - known:
        close = difflib.get_close_matches(name, known, n=1)
        raise HloserveError(f"LLM has no option {name}" + "".join(f"; use {c}" for c in close))
    if folder := options.get("kv_cache_dir"):
        options = {**options, "kv_cache_dir": user_path(folder)}
    return Options(
        *(kind(**{n: v for n, v in options.items() if known[n] is kind}) for kind in kinds)
    )


def start(bundle: Path, template: Path | None, options: Options) -> Started:
    options = options._replace(session=with_samples(options.session, bundle))
    if (bundle / ENCODING_FILE).exists():
        options.engine.check_for_encoder()
        options.images.check(None)
        return _start_encoder(bundle, template, options.session)
    return _start_decoder(bundle, template, *options)


def _start_decoder(
    bundle: Path,
    template: Path | None,
    options: SessionOptions,
    engine_options: EngineOptions,
    image_options: ImageOptions,
) -> Started:
    if draft := engine_options.draft_model:
        draft = resolve_bundle(os.fspath(draft))
        if (draft / ENCODING_FILE).exists():
            raise HloserveError("draft_model embeds or scores texts; give a model that generates")
        engine_options = replace(engine_options, draft_model=draft)
    with ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        loading = pool.submit(TextModel.load, bundle, template)
        from hloserve.runtime.engine.engine import Engine
        from hloserve.runtime.execution.session import Session
        from hloserve.runtime.speculation.draft_model import draft_bytes

        reserved = draft_bytes(draft) if draft else 0
        if engine_options.speculative in ("auto", "mtp") and (bundle / DRAFT_FILE).is_file():
            reserved += draft_bytes(bundle, is_head=True)
        session = stack.enter_context(Session(bundle, options, reserved))
        text, config = loading.result(), session.config
        image_options.check(session.image_layout)
        if draft and Tokenizer(draft).vocabulary() != text.tokenizer.vocabulary():
            raise HloserveError("draft_model has another tokenizer; use one of the same family")
        engine = stack.enter_context(Engine(session, engine_options))
        jobs = JobBuilder(
            text,
            config.vocab_size,
            config.max_model_len,
            config.max_tokens,
            pool_tokens=config.pool_tokens,
            image_layout=session.image_layout,
            image_options=image_options,
        )
        work = Generation(session, engine, jobs)
        return Started(bundle, session.options, engine, jobs, work, stack.pop_all())


def _start_encoder(bundle: Path, template: Path | None, options: SessionOptions) -> Started:
    encoding, text = Encoding.read(bundle), TextModel.load(bundle, template)
    if template and encoding.template_variables is None:
        raise HloserveError("chat_template is given, but this model uses none; leave it out")
    from hloserve.runtime.engine.encoder import Encoder
    from hloserve.runtime.execution.encoder_session import EncoderSession

    with ExitStack() as stack:
        session = stack.enter_context(EncoderSession(bundle, options))
        encoder, length = stack.enter_context(Encoder(session)), session.config.max_model_len
        jobs = JobBuilder(text, text.tokenizer.size, length, None, pool_tokens=length)
        work = Retrieval(encoder, EncoderInput(text, encoding, length))
        return Started(bundle, session.options, encoder, jobs, work, stack.pop_all())
