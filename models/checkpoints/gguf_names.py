"""What the names of GGUF files say: their parts, their type, and whose tower they hold."""

import re
from collections.abc import Iterable
from pathlib import Path

from hloserve.common.errors import HloserveError

_PART = re.compile(r"-\d{5}-of-(?!00000)(\d{5})(?=\.gguf$)", re.IGNORECASE)
# The words of a file's name that do not say which model it is.
_FORM = re.compile(r"mmproj|model|gguf|ud|b?f(p?16|32)|i?q\d(_[a-z\d]{1,3})*|mxfp4(_moe)?")
_PROJECTOR_TYPES = ("bf16", "f16", "f32", "q8_0")  # best first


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
