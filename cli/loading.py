"""Starts the model that the flags describe."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from hloserve.cli.flags import ADAPTERS, ENGINE, IMAGES, SESSION, TRANSFER
from hloserve.serving.llm import LLM
from hloserve.serving.prompt.prompts import Chat, Prompt

logger = logging.getLogger(__name__)


def load_llm(values: flags.FlagValues, bundle: Path | None = None, **more: Any) -> LLM:
    """`bundle` is the model's, if the caller has found it already."""
    options: dict[str, Any] = {"chat_template": getattr(values, "chat_template", None)}
    for group in (SESSION, ENGINE, IMAGES, ADAPTERS, TRANSFER):
        options |= group.given(values)
    revision = None if bundle else values.revision
    return LLM(bundle or values.model, revision=revision, **options | more)


def framing(
    llm: LLM, raw: bool = False, system: str | None = None, images: Sequence[str] = ()
) -> Callable[[str], Prompt]:
    """How a plain text becomes a prompt."""
    if raw or (not llm.generates and not system and not images):
        return str
    llm.check_generates()
    if not llm.jobs.model.templates and not system and not images:
        logger.info("The model has no chat template, so it continues the prompt as it is")
        return str
    opening = [{"role": "system", "content": system}] if system else []
    shown = [{"type": "image", "image": image} for image in images]
    return lambda text: Chat(
        [*opening, {"role": "user", "content": [*shown, text] if shown else text}]
    )
