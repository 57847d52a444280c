"""Tells folders from hub ids, with no network and no heavy import."""

import os
import re
from pathlib import Path

from hloserve.common.errors import HloserveError
from hloserve.models.checkpoints.layout import CONFIG_FILE

_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


def local_folder(model: str | Path) -> Path | None:
    """Returns the folder that `model` names, or None if it can only be a hub id."""
    path = os.path.expanduser(model)  # noqa: PTH111 (unlike Path, these never raise on odd names)
    if os.path.isdir(path):  # noqa: PTH112
        return Path(path).resolve()
    if os.path.isfile(path):  # noqa: PTH113
        raise HloserveError(
            f"the model {model} is a file; give the folder of a safetensors checkpoint or a bundle"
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
    if any(folder.glob("*.gguf")):
        raise HloserveError(f"{folder} holds GGUF; use the safetensors checkpoint it was made from")
    if (folder / "adapter_config.json").exists():
        raise HloserveError(f"{folder} is an adapter; merge it into its base model first")
    raise HloserveError(
        f"{folder} has no {CONFIG_FILE} and no program; give the folder of a checkpoint or a bundle"
    )


def downloaded_snapshot(repo_id: str) -> Path | None:
    """Returns where the hub's client last put `repo_id`; some files may be missing."""
    from huggingface_hub.constants import HF_HUB_CACHE

    repo = Path(HF_HUB_CACHE, "models--" + repo_id.replace("/", "--"))
    try:
        snapshot = repo / "snapshots" / (repo / "refs" / "main").read_text().strip()
    except OSError:
        return None
    return snapshot.resolve() if snapshot.is_dir() else None
