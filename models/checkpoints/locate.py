"""Tells folders and GGUF files from hub ids, with no network and no heavy import."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from hloserve.common.errors import HloserveError
from hloserve.models.checkpoints.layout import CONFIG_FILE

_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_HUB_GGUF = re.compile(rf"(?P<repo>{_HUB_ID.pattern}):(?P<type>[\w.-]{{1,96}})", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_PART = re.compile(r"-\d{5}-of-(?!00000)(\d{5})(?=\.gguf$)", re.IGNORECASE)
# The words of a file's name that do not say which model it is.
_FORM = re.compile(r"mmproj|model|gguf|ud|b?f(p?16|32)|i?q\d(_[a-z\d]{1,3})*|mxfp4(_moe)?")
_PROJECTOR_TYPES = ("bf16", "f16", "f32", "q8_0")  # best first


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


def part_names(name: str) -> list[str]:
    """The names of all parts of a GGUF file, from that of any."""
    count = match[1] if (match := _PART.search(name)) else "1"
    return [_PART.sub(f"-{i + 1:05}-of-{count}", name) for i in range(int(count))]


def gguf_parts(path: Path) -> list[Path]:
    parts = [path.with_name(name) for name in part_names(path.name)]
    if missing := next((part for part in parts if not part.is_file()), None):
        raise HloserveError(f"{missing} is missing, of {len(parts)} parts; finish the download")
    return parts


def gguf_choices(names: Iterable[str], type: str = "") -> list[str]:
    """One file of each model of that type among `names`."""
    ending = re.compile(
        rf"(^|[-._/]){re.escape(type)}\.gguf$" if type else r"\.gguf$", re.IGNORECASE
    )
    wholes = {_PART.sub("", name): name for name in sorted(names) if "mmproj" not in name}
    return [name for whole, name in wholes.items() if ending.search(whole)]


def projector_among(names: Iterable[str], model: str) -> str | None:
    """The `mmproj` file that has the name of that GGUF file's model, or else one with no name."""

    def words(name: str) -> list[str]:
        return re.split(r"[-.]|(?<=mmproj)_|_(?=mmproj)", _PART.sub("", Path(name).name.lower()))

    def stem(name: str) -> list[str]:
        return [word for word in words(name) if word and not _FORM.fullmatch(word)]

    def rank(name: str) -> tuple[bool, list[bool], str]:
        return not stem(name), [type not in words(name) for type in _PROJECTOR_TYPES], name

    files = (name for name in names if {"mmproj", "gguf"} <= {*words(name)})
    fitting = (name for name in files if name.endswith(".gguf") and stem(name) in ([], stem(model)))
    return min(fitting, key=rank, default=None)


def projector_beside(model: Path) -> Path | None:
    """On the hub, a model in parts may have a folder of its own, just below that file."""
    is_below = model.parent.parent.parent.name == "snapshots"
    folder = model.parent.parent if is_below else model.parent
    name = projector_among((path.name for path in folder.glob("*mmproj*")), model.name)
    return folder / name if name else None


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
