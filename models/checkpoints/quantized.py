"""Joins the tensors of a quantised safetensors checkpoint into weights of `hlo_tools/formats.py`.

Codes and scales keep their bits. Scales for activations are dropped: the kernels find their own.
"""

import functools
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from hloserve.common.errors import HloserveError
from hloserve.common.text_files import read_json
from hloserve.hlo_tools.formats import format_named
from hloserve.models.checkpoints.tensors import FLOAT_DTYPES, ComputedTensor, FileTensor, array_of

_SECTIONS = ("quantization_config", "compression_config", "quantization")
_LAYOUTS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "dense")
# For each method, the values that we implement of the settings that change the layout.
_KNOWN: dict[str, dict[str, tuple[Any, ...]]] = {
    "awq": {
        "bits": (4,),
        "version": ("gemm",),
        "format": ("gemm",),
        "backend": ("autoawq", "auto"),
    },
    "gptq": {"bits": (4, 8), "is_marlin_format": (False,), "pack_dtype": ("int32",)}
    | dict.fromkeys(("checkpoint_format", "format"), ("gptq", "gptq_v2")),
    "compressed-tensors": {"format": (*_LAYOUTS, "mixed-precision"), "transform_config": ({},)},
    "fp8": {"fmt": ("e4m3",)},
    "mxfp4": {},
}
_FOR_ACTIVATIONS = re.compile(r"\.(input_scale|input_zero_point|activation_scale)$")
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of eight outputs lies

Tensors = dict[str, FileTensor]
Lazy = Callable[[], np.ndarray]


@dataclass(frozen=True)
class Scheme:
    method: str
    zero_offset: int  # GPTQ's first layout saves each zero point less one
    tile: tuple[int, int]  # the outputs and inputs that share a scale, if both are several


def read_scheme(config_path: Path) -> Scheme | None:
    """How config.json says that the weights are quantised. Refuses what is not implemented."""
    raw = read_json(config_path)
    configs = [each for each in (raw, raw.get("text_config")) if isinstance(each, dict)]
    section = next((c[name] for name in _SECTIONS for c in configs if c.get(name)), None)
    if section is None:
        return None
    settings = section if isinstance(section, dict) else {}
    method = str(settings.get("quant_method")).lower()
    if method not in _KNOWN:
        raise HloserveError(
            f"{config_path}: quant_method is {settings.get('quant_method')!r}, which is not "
            f"implemented; use a checkpoint in {', '.join(_KNOWN)} or GGUF, or the original"
        )
    for name, known in _KNOWN[method].items():
        value = settings.get(name)
        if value is not None and (value.lower() if isinstance(value, str) else value) not in known:
            raise HloserveError(
                f"{config_path}: {method} with {name} {value!r:.80} is not implemented; use "
                "another copy of the model"
            )
    tile = settings.get("weight_block_size") or (128, 128)
    if not (isinstance(tile, list | tuple) and [type(n) for n in tile if n] == [int, int]):
        raise HloserveError(f"{config_path}: weight_block_size is {tile!r:.80}; it takes two sizes")
    is_second = "gptq_v2" in (settings.get("checkpoint_format"), settings.get("format"))
    return Scheme(method, int(method == "gptq" and not is_second), (tile[0], tile[1]))


def joined(scheme: Scheme | None, tensors: Mapping[str, FileTensor], folder: Path) -> Tensors:
    """Tensors that belong to no quantised weight pass through."""
    if scheme is None:
        return dict(tensors)
    rest = {name: each for name, each in tensors.items() if not _FOR_ACTIVATIONS.search(name)}
    for name, tensor in tensors.items():
        stem, _, last = name.rpartition(".")
        parts = _Parts(scheme, rest, f"{stem}.", folder)
        if last == "qweight":
            rest[f"{stem}.weight"] = parts.awq() if scheme.method == "awq" else parts.gptq()
        elif last == "weight_packed":
            rest[f"{stem}.weight"] = parts.packed()
        elif last == "weight" and tensor.dtype in ("I8", "F8_E4M3"):
            rest[name] = parts.bytewise()
        elif last.endswith("_blocks"):
            rest[name] = parts.mxfp4(last.removesuffix("_blocks"))
    return rest


class _Parts:
    """The tensors of one layer. Each method takes those of its layout, and returns the weight."""

    def __init__(self, scheme: Scheme, tensors: Tensors, stem: str, folder: Path) -> None:
        self._scheme, self._tensors, self._stem, self._folder = scheme, tensors, stem, folder

    def awq(self) -> FileTensor:
        words = self._take("qweight", ["I32"], None, None)
        inputs, outputs = words.shape[0], 8 * words.shape[1]
        scales = self._take("scales", FLOAT_DTYPES, None, outputs)
        zeros = self._take("qzeros", ["I32"], scales.shape[0], words.shape[1])

        def codes(tensor: FileTensor) -> np.ndarray:
            eights = _codes(array_of(tensor), 4).reshape(len(array_of(tensor)), -1, 8)
            return eights[..., _AWQ_ORDER].reshape(-1, outputs).T

        fields = lambda: codes(words), lambda: array_of(scales).T, lambda: codes(zeros)
        return self._matrix("u4", (outputs, inputs), scales, scales.shape[0], *fields)

    def gptq(self) -> FileTensor:
        words = self._take("qweight", ["I32"], None, None)
        scales = self._take("scales", FLOAT_DTYPES, None, outputs := words.shape[1])
        zeros = self._take("qzeros", ["I32"], groups := scales.shape[0], None)
        bits = self._bits(32 * zeros.shape[1] / outputs)
        inputs = words.shape[0] * 32 // bits
        fields = (
            lambda: _codes(array_of(words).T, bits),
            lambda: array_of(scales).T,
            lambda: (_codes(array_of(zeros), bits).T + self._scheme.zero_offset) & (2**bits - 1),
        )
        return self._matrix(f"u{bits}", (outputs, inputs), scales, groups, *fields)

    def packed(self) -> FileTensor:
        words = self._take("weight_packed", ["I32"], None, None)
        inputs = int(array_of(self._take("weight_shape", ["I64", "I32"], 2))[1])
        outputs, bits = words.shape[0], self._bits(32 * words.shape[1] / max(inputs, 1))
        scales = self._take("weight_scale", FLOAT_DTYPES, outputs, None)
        groups = scales.shape[1]
        fields = [lambda: _codes(array_of(words), bits), lambda: array_of(scales)]
        if self._has("weight_zero_point"):
            zeros = self._take("weight_zero_point", ["I32"], -(-outputs * bits // 32), groups)
            fields.append(lambda: _codes(array_of(zeros).T, bits).T[:outputs])
        return self._matrix(f"u{bits}", (outputs, inputs), scales, groups, *fields)

    def bytewise(self) -> FileTensor:
        """One scale for all, for each output, for each group of its inputs, or for each tile."""
        codes = self._take("weight", ["I8", "F8_E4M3"], None, None)
        name = "weight_scale_inv" if self._has("weight_scale_inv") else "weight_scale"
        scales = self._take(name, FLOAT_DTYPES)
        (outputs, inputs), (rows, groups) = codes.shape, (*scales.shape, 1, 1)[:2]
        run, width = self._scheme.tile
        if rows in (1, outputs):
            run = outputs // rows
        elif (rows, groups * width) != (-(-outputs // run), inputs):
            raise self._fault(f"{name} does not fit whole tiles of {run} by {width}")
        if math.prod(scales.shape) != rows * groups:
            raise self._fault(f"{name} has more than two axes")

        def spread(tensor: FileTensor) -> np.ndarray:
            return array_of(tensor).reshape(rows, groups)[np.arange(outputs) // run]

        flip = 128 if codes.dtype == "I8" else 0
        fields = [lambda: array_of(codes).view(np.uint8) ^ flip, lambda: spread(scales)]
        if flip and self._has("weight_zero_point"):
            zeros = self._take("weight_zero_point", ["I8"], *scales.shape)
            fields.append(lambda: spread(zeros).view(np.uint8) ^ flip)
        return self._matrix("u8" if flip else "e4m3", (outputs, inputs), scales, groups, *fields)

    def mxfp4(self, name: str) -> FileTensor:
        """It keeps the name of its blocks, since its axes are not those of the plain tensor."""
        blocks = self._take(f"{name}_blocks", ["U8"], None, None, None, 16)
        scales = self._take(f"{name}_scales", ["U8"], *blocks.shape[:3])

        def compute() -> Iterator[np.ndarray]:
            for scale, codes in zip(array_of(scales), array_of(blocks), strict=True):
                yield _blocks(scale[..., None], _nibbles(_codes(codes, 4)))[None]

        shape = (*blocks.shape[:2], blocks.shape[2] * (format := format_named("MXFP4")).block_bytes)
        return ComputedTensor("U8", shape, blocks.spans, compute, format)

    def _matrix(
        self,
        kind: str,
        shape: tuple[int, int],
        scale_tensor: FileTensor,
        groups: int,
        codes: Lazy,
        scales: Lazy,
        zeros: Lazy | None = None,
    ) -> FileTensor:
        outputs, inputs = shape
        if inputs % (32 * groups):
            raise self._fault(f"its groups of {inputs / groups:g} inputs are not a multiple of 32")
        block, order = math.gcd(inputs // groups, 256), self._order(inputs, groups)
        name = f"{kind}x{block}_{scale_tensor.dtype.lower()}{'_zero' if zeros else ''}"

        def compute() -> list[np.ndarray]:
            spread = functools.partial(np.repeat, repeats=inputs // groups // block, axis=1)
            numbers = (spread(each())[..., None] for each in filter(None, (scales, zeros)))
            values = (codes()[:, order] if order else codes()).reshape(outputs, -1, block)
            return [_blocks(*numbers, _nibbles(values) if kind == "u4" else values)]

        format = replace(format_named(name), order=order)
        return ComputedTensor("U8", format.stored_shape(shape), scale_tensor.spans, compute, format)

    def _has(self, name: str) -> bool:
        return self._stem + name in self._tensors

    def _take(self, name: str, dtypes: Collection[str], *shape: int | None) -> FileTensor:
        """A size of `None` is free, and with no sizes the whole shape is."""
        if (tensor := self._tensors.pop(self._stem + name, None)) is None:
            raise self._fault(f"{name} is missing")
        fits = not shape or (
            len(shape) == len(tensor.shape)
            and all(size in (None, n) for size, n in zip(shape, tensor.shape, strict=True))
        )
        if tensor.dtype not in dtypes or 0 in tensor.shape or not fits:
            raise self._fault(f"{name} is {tensor.dtype}{list(tensor.shape)}, which does not fit")
        return tensor

    def _bits(self, bits: float) -> int:
        if bits not in (4, 8):
            raise self._fault(f"its codes have {bits:g} bits, not 4 or 8")
        return int(bits)

    def _order(self, inputs: int, groups: int) -> tuple[int, ...]:
        """The inputs, group by group, unless they are so already."""
        if not (name := next(filter(self._has, ("g_idx", "weight_g_idx")), None)):
            return ()
        listed = array_of(self._take(name, ["I32"], inputs))
        order = np.argsort(listed, kind="stable")
        if (listed[order] != np.arange(inputs) * groups // inputs).any():
            raise self._fault(f"{name} does not list {groups} groups of one size")
        return () if (order == np.arange(inputs)).all() else tuple(order.tolist())

    def _fault(self, cause: str) -> HloserveError:
        return HloserveError(
            f"cannot read {self._stem[:-1]} in {self._folder} as {self._scheme.method}: {cause}; "
            "use another copy of the model, such as a GGUF file"
        )


def _codes(words: np.ndarray, bits: int) -> np.ndarray:
    """Those of each row's words, lowest first."""
    data = np.ascontiguousarray(words).view(np.uint8)
    return np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], -1) if bits == 4 else data


def _nibbles(codes: np.ndarray) -> np.ndarray:
    low, high = np.split(codes, 2, axis=-1)
    return low | high << 4


def _blocks(*fields: np.ndarray) -> np.ndarray:
    """Rows of blocks, from fields `[…, blocks, n]`."""
    data = np.concatenate([np.ascontiguousarray(each).view(np.uint8) for each in fields], axis=-1)
    return data.reshape(*data.shape[:-2], -1)
