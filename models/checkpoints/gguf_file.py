"""Lists the keys and the tensors of a GGUF file, and of the other parts of a split one.

The `gguf` package supplies the format's constants. Its reader is not used, since it takes ten
seconds over a vocabulary, and allocates without end if a file overstates an array's length.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from hloserve.common.errors import HloserveError
from hloserve.common.text_files import refuse_lfs_pointer
from hloserve.hlo_tools.formats import GGUF_FORMATS
from hloserve.models.checkpoints.gguf_names import gguf_parts
from hloserve.models.checkpoints.tensors import FLOAT_DTYPES, Span, StoredTensor

# Of all parts together. The largest vocabularies take 16 MB, and 1.3 million values.
MAX_HEADER_BYTES = 64 << 20
MAX_VALUES = 1 << 22
MAX_ENTRIES = 1 << 16  # keys, and tensors
MAX_NAME_BYTES = 256

_FORMATS = {format.name: format for format in GGUF_FORMATS}
_TYPE_NAMES = {type.value: type.name for type in GGMLQuantizationType}
_SCALARS = {"UINT8": "B", "INT8": "b", "UINT16": "H", "INT16": "h", "UINT32": "I", "INT32": "i"}
_SCALARS |= {"UINT64": "Q", "INT64": "q", "FLOAT32": "f", "FLOAT64": "d", "BOOL": "?"}
_CODES = {GGUFValueType[name].value: code for name, code in _SCALARS.items()}


@dataclass(frozen=True)
class GgufFile:
    keys: dict[str, Any]
    tensors: dict[str, StoredTensor]


def read_gguf(path: Path) -> GgufFile:
    parts, reader, whole = gguf_parts(path), _Reader(), GgufFile({}, {})
    for number, part in enumerate(parts):
        file = reader.read(part)
        stated = file.keys.get("split.no", 0), file.keys.get("split.count") or 1
        if stated != (number, len(parts)):
            raise HloserveError(
                f"{part} is named as part {number + 1} of {len(parts)}, but its split.no and "
                "split.count disagree; give the parts their first names, NAME-00001-of-0000N.gguf"
            )
        if twice := file.tensors.keys() & whole.tensors.keys():
            raise HloserveError(f"{path} holds {min(twice)} twice; download its parts again")
        whole.keys.update(file.keys if number == 0 else {})
        whole.tensors.update(file.tensors)
    return whole


class _Reader:
    """Checks each count against the limits and the file's size, before it acts on it."""

    def __init__(self) -> None:
        self._room = {"values": MAX_VALUES, "keys and tensors": MAX_ENTRIES}
        self._room["bytes"] = MAX_HEADER_BYTES

    def read(self, path: Path) -> GgufFile:
        try:
            refuse_lfs_pointer(path)
            with path.open("rb") as file:
                if file.read(4) != b"GGUF":
                    raise HloserveError(f"{path} does not start as GGUF does; download it again")
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as self._data:
                    self._path, self._at = path, 4
                    return self._file()
        except OSError as error:
            raise HloserveError(f"cannot read {path}: {error.strerror or error}") from error

    def _file(self) -> GgufFile:
        version, num_tensors, num_keys = self._numbers("IQQ")
        if version not in (2, 3):
            kind = f"of version {version}" if version % 65536 else "big-endian"
            raise HloserveError(f"{self._path} is {kind}; use little-endian GGUF of version 2 or 3")
        self._spend("keys and tensors", num_keys + num_tensors)
        keys: dict[str, Any] = {}
        for _ in range(num_keys):
            name = self._name(keys)
            keys[name] = self._value(name)
        entries: dict[str, tuple[Any, ...]] = {}
        for _ in range(num_tensors):
            name, (rank,) = self._name(entries), self._numbers("I")
            if not 1 <= rank <= 4:
                raise self._fault(f"{name} has {rank} axes")
            entries[name] = self._numbers(f"{rank}Q")[::-1], *self._numbers("IQ")
        alignment = keys.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise self._fault("general.alignment is not a power of two")
        base = end = self._at + -self._at % alignment
        tensors = {}
        for name, (shape, kind, offset) in sorted(entries.items(), key=lambda item: item[1][2]):
            if base + offset < end:
                raise self._fault(f"{name} overlaps another tensor")
            tensors[name] = self._tensor(name, shape, kind, base + offset)
            if (end := base + offset + tensors[name].size_bytes) > len(self._data):
                raise self._fault(f"{name} ends at byte {end:,} of {len(self._data):,}")
        return GgufFile(keys, tensors)

    def _tensor(self, name: str, shape: tuple[int, ...], kind: int, start: int) -> StoredTensor:
        type = _TYPE_NAMES.get(kind, f"type {kind}")
        if type not in (*FLOAT_DTYPES, *_FORMATS):
            raise HloserveError(
                f"{self._path} stores {name} as {type}, which is not implemented; use a file with "
                f"only {', '.join((*FLOAT_DTYPES, *_FORMATS))}, such as its Q4_K_M"
            )
        format = _FORMATS.get(type)
        if 0 in shape or (format and shape[-1] % format.block):
            raise self._fault(f"{name} is {type}{list(shape)}, which is not whole blocks")
        shape = format.stored_shape(shape) if format else shape
        size = math.prod(shape) * (1 if format else 4 if type == "F32" else 2)
        return StoredTensor(
            "U8" if format else type, shape, (Span(self._path, start, size),), format
        )

    def _value(self, name: str) -> Any:
        (kind,), count = self._numbers("I"), None
        if kind == GGUFValueType.ARRAY:
            kind, count = self._numbers("IQ")
        size = 1 if count is None else count
        self._spend("values", size)
        if kind == GGUFValueType.STRING:
            values = [self._text() for _ in range(size)]
        elif kind in _CODES:
            values = list(self._numbers(f"{size}{_CODES[kind]}"))
        else:
            raise self._fault(f"{name} has values of type {kind}")
        return values[0] if count is None else values

    def _name(self, earlier: dict[str, Any]) -> str:
        name = self._text()
        if len(name) > MAX_NAME_BYTES or not name.isprintable() or name in earlier:
            raise self._fault(f"the name {name[:80]!r} is too long, unprintable or given twice")
        return name

    def _text(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _numbers(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{codes}", self._take(struct.calcsize(f"<{codes}")))

    def _take(self, size: int) -> bytes:
        if (end := self._at + size) > len(self._data):
            raise self._fault(f"its header runs to byte {end:,} of {len(self._data):,}")
        self._spend("bytes", size)
        start, self._at = self._at, end
        return self._data[start:end]

    def _spend(self, what: str, count: int) -> None:
        self._room[what] -= count
        if self._room[what] < 0:
            raise self._fault(f"its header has more {what} than the limit")

    def _fault(self, cause: str) -> HloserveError:
        return HloserveError(f"{self._path} is truncated or damaged: {cause}; download it again")
