"""Tells folders and GGUF files from hub ids, with no network and no heavy import."""

import os
import re
from pathlib import Path

from hloserve.common.errors import HloserveError
from hloserve.models.checkpoints.gguf_names import gguf_choices, part_names
from hloserve.models.checkpoints.layout import CONFIG_FILE

_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_HUB_GGUF = re.compile(rf"(?P<repo>{_HUB_ID.pattern}):(?P<type>[\w.-]{{1,96}})", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")


def local_source(model: str | Path, revision: str | None = None) -> Path | None:
    """Like `local_folder`, but also takes a GGUF file, or `OWNER/REPO:TYPE` as a hub id."""
    if revision is not None:
        if not (isinstance(revision, str) and revision):
            raise HloserveError(f"revision is {revision!r}; give a branch, a tag or a commit")
        if local_source(model):
            raise HloserveError(f"revision is for hub ids, and {model} is local; leave it out")
    path = os.path.expanduser(model)  # noqa: PTH111
    if path.lower().endswith(".gguf") and not os.path.isdir(path):  # noqa: PTH112
        if not os.path.isfile(path):  # noqa: PTH113
            raise HloserveError(
                f"the model {str(model)!r} is not a file that exists; check the path"
            )
        return Path(path).parent.resolve() / Path(path).name  # a link keeps its part's number
    return None if hub_gguf(model) and not os.path.exists(path) else local_folder(model)  # noqa: PTH110


def hub_gguf(model: str | Path) -> tuple[str, str] | None:
    """The repository and the type, if `model` has both."""
    match = isinstance(model, str) and _HUB_GGUF.fullmatch(model)
    return (match["repo"], match["type"]) if match else None


def local_folder(model: str | Path) -> Path | None:
    """Returns the folder that `model` names, or None if it can only be a hub id."""
    path = os.path.expanduser(model)  # noqa: PTH111 (unlike Path, these never raise on odd names)
    if os.path.isdir(path):  # noqa: PTH112
        return Path(path).resolve()
    if os.path.isfile(path):  # noqa: PTH113
        raise HloserveError(
            f"the model {model} is a file; give the folder of a checkpoint or a bundle, or a .gguf"
        )
    if isinstance(model, Path) or not _HUB_ID.fullmatch(model):
        raise HloserveError(
            f"the model {str(model)!r} is not a folder that exists, nor a Hugging Face id such as "
            "Qwen/Qwen3-0.6B; check the path"
        )
    return None


def require_config(folder: Path) -> None:
    if (folder / CONFIG_FILE).exists():
        return
    if found := min(folder.glob("*.gguf"), default=None):
        raise HloserveError(f"{folder} holds GGUF; give the file itself, such as {found}")
    if (folder / "adapter_config.json").exists():
        raise HloserveError(f"{folder} is an adapter; merge it, or give it as --lora_modules")
    raise HloserveError(
        f"{folder} has no {CONFIG_FILE} and no program; give the folder of a checkpoint or a bundle"
    )


def downloaded_source(model: str, revision: str | None = None) -> Path | None:
    """What an earlier download left of a hub id: its snapshot, or its whole GGUF file."""
    repo_id, type = hub_gguf(model) or (model, None)
    if (snapshot := downloaded_snapshot(repo_id, revision)) is None or type is None:
        return snapshot
    names = {str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()}
    choices = gguf_choices(names, type)
    return (
        snapshot / choices[0] if len(choices) == 1 and {*part_names(choices[0])} <= names else None
    )


def downloaded_snapshot(repo_id: str, revision: str | None = None) -> Path | None:
    """Returns where the hub's client last put `repo_id`; some files may be missing.

    A branch or tag that is asked for by name has none, since only the hub knows where it is now.
    """
    if revision and not _COMMIT.fullmatch(revision):
        return None
    from huggingface_hub.constants import HF_HUB_CACHE

    repo = Path(HF_HUB_CACHE, "models--" + repo_id.replace("/", "--"))
    try:
        snapshot = repo / "snapshots" / (revision or (repo / "refs" / "main").read_text().strip())
    except OSError:
        return None
    return snapshot.resolve() if snapshot.is_dir() else None
