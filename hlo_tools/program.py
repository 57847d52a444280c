"""Loads a program in any of its formats."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.bundle import WeightsFile, find_program
from hloserve.hlo_tools.contract import WEIGHTS_FILE
from hloserve.hlo_tools.entry import read_signature, write_parameters
from hloserve.hlo_tools.signature import Signature

PROGRAM_SUFFIXES = (".mlirbc", ".mlir", ".hlo", ".txt", ".pb")
MAX_PROGRAM_BYTES = 256 << 20  # a 100-layer program is a few MB, unless weights were baked in

# Custom calls that XLA itself expands into plain arithmetic.
_PURE_CUSTOM_CALLS = frozenset(
    {"shape_assertion", "Sharding", "TopK", "ApproxTopK"}
    | {f"mhlo.{name}" for name in ("topk", "erf", "tan", "acos", "acosh", "asin", "asinh")}
    | {f"mhlo.{name}" for name in ("atanh", "cosh", "sinh")}
    | {f"stablehlo.dynamic_{name}" for name in ("top_k", "reduce_window", "approx_top_k")}
)
_HOST_OPS = frozenset({"infeed", "outfeed", "send", "recv"})


@dataclass(frozen=True)
class Program:
    path: Path
    signature: Signature
    bytecode: bytes  # StableHLO with names and donation as attributes; empty if there are obstacles
    obstacles: tuple[str, ...]  # what keeps it from running, whatever its signature
    weights: WeightsFile | None = None

    @property
    def digest(self) -> bytes:
        """Of the file, which unlike `bytecode` is the same under every jaxlib."""
        return hashlib.sha256(self.path.read_bytes()).digest()


def load_program(path: str | os.PathLike[str], part: str | None = None) -> Program:
    """Reads a bundle, or a bare `.mlirbc`, `.mlir`, `.hlo`, `.txt` (HLO text) or `.pb` file.

    `part` names the file of another of a bundle's programs.
    """
    path = Path(path)
    try:
        if path.is_dir():
            file, manifest = find_program(path)
            if part:
                manifest.check_file(part)
            program = _read(path / part if part else file)
            weights = WeightsFile(path / WEIGHTS_FILE, manifest, program.bytecode)
            return replace(program, weights=weights)
        return _read(path)
    except OSError as error:
        raise HloserveError(f"cannot read {error.filename}: {error.strerror}") from error


def _read(path: Path) -> Program:
    if (size := path.stat().st_size) > MAX_PROGRAM_BYTES:
        raise HloserveError(
            f"{path} has {size:,} bytes, over the limit of {MAX_PROGRAM_BYTES:,}; pass the "
            "weights as parameters, so that they are not constants in the program"
        )
    if path.suffix not in PROGRAM_SUFFIXES:
        raise HloserveError(f"{path} is not a bundle, or a .mlirbc, .mlir, .hlo, .txt or .pb file")
    try:
        with mlir.context():
            return _read_stablehlo(path) if "mlir" in path.suffix else _read_hlo(path)
    except mlir.ParseError as error:
        cause = " ".join(str(error).split())[:400]
        raise HloserveError(f"cannot parse {path}: {cause}; export it again") from error


def _read_stablehlo(path: Path) -> Program:
    if path.suffix == ".mlirbc":
        module = mlir.parse_portable(path.read_bytes())
    else:
        module = mlir.parse(path.read_text("utf-8-sig").encode())
    ops = mlir.walk(module)
    if not any(op.name == "func.func" and mlir.attribute(op, "sym_name") == "main" for op in ops):
        raise ValueError("it has no function named main")
    obstacles = _obstacles(
        (op.name.removeprefix("stablehlo."), mlir.attribute(op, "call_target_name")) for op in ops
    )
    return _program(path, read_signature(module), None if obstacles else module, obstacles)


def _read_hlo(path: Path) -> Program:
    from hloserve.hlo_tools.hlo_proto import read_hlo

    is_text = path.suffix != ".pb"
    hlo = read_hlo(
        mlir.parse_hlo_text(path.read_text("utf-8-sig")) if is_text else path.read_bytes()
    )
    if hlo.is_optimized:
        obstacles: tuple[str, ...] = (
            "it is optimised HLO, already fused and scheduled for one device, and cannot be "
            "compiled again; use the dump named before_optimizations, or lowered.as_text()",
        )
    else:
        obstacles = _obstacles((i.opcode, i.custom_call_target) for i in hlo.instructions)
    return _program(
        path, hlo.signature, None if obstacles else mlir.convert_hlo(hlo.proto), obstacles
    )


def _program(
    path: Path, signature: Signature, module: mlir.Module | None, obstacles: tuple[str, ...]
) -> Program:
    if module is None:
        return Program(path, signature, b"", obstacles)
    write_parameters(module, signature.parameters[: len(mlir.function(module).arguments)])
    return Program(path, signature, mlir.to_bytecode(module), ())


def _obstacles(ops: Iterable[tuple[str, str | None]]) -> tuple[str, ...]:
    found = []
    for opcode, target in dict.fromkeys(ops):
        if opcode in _HOST_OPS or (target and "callback" in target):
            found.append(
                f"it calls back to the host ({target or opcode}); remove jax.debug.print, "
                "pure_callback and io_callback from the step"
            )
        elif target and target not in _PURE_CUSTOM_CALLS:
            found.append(f"it has the unknown custom call {target!r}; write that op in plain JAX")
    return tuple(found)
