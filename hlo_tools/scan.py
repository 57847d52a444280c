"""Finds what each parameter of a program is for, or every way in which it breaks the contract."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from hloserve.hlo_tools.bundle import WeightsFile
from hloserve.hlo_tools.contract import (
    CACHE_NAMES,
    CACHE_ROLES,
    ENCODER_RESULTS,
    CacheKind,
    Result,
    Role,
)
from hloserve.hlo_tools.roles import listed, resolve_roles
from hloserve.hlo_tools.signature import DTYPES, FLOATS, Parameter, Signature


@dataclass(frozen=True)
class Scan:
    roles: Mapping[Role, Parameter]
    kv_caches: tuple[Parameter, ...]
    cache_kinds: tuple[CacheKind, ...]  # of each of those
    weights: tuple[Parameter, ...]
    outputs: Mapping[Result, int]
    sizes: Mapping[str, int]  # those of T, R, P and L that the program fixes
    violations: tuple[str, ...]

    @property
    def logits_output(self) -> int | None:
        return self.outputs.get(Result.LOGITS)

    @property
    def result(self) -> Result:
        """What the program is for."""
        return next((name for name in ENCODER_RESULTS if name in self.outputs), Result.LOGITS)

    @property
    def main_output(self) -> int:
        return self.outputs.get(self.result, 0)


def scan(signature: Signature, weights_file: WeightsFile | None = None) -> Scan:
    kv_caches = tuple(p for p in signature.parameters if p.aliased_output is not None)
    others = [p for p in signature.parameters if p.aliased_output is None]
    violations: list[str] = []
    sizes: dict[str, int] = {}
    outputs = _find_outputs(signature, kv_caches, sizes, violations)
    roles, disputed = resolve_roles(others, weights_file or {}, sizes, violations)
    kinds = tuple(_kind(p, roles) for p in kv_caches)
    if signature.outputs not in ENCODER_RESULTS:
        _check_kv_caches(kv_caches, kinds, violations)
    elif kv_caches:
        violations.append(f"it returns {signature.outputs}, so it can have no caches; donate none")
    _check_kinds(signature, kinds, roles, violations)
    taken = {p.index for p in (*roles.values(), *disputed)}
    weights = tuple(p for p in others if p.index not in taken)
    _check_weights(weights, weights_file, violations)
    return Scan(roles, kv_caches, kinds, weights, outputs, sizes, tuple(violations))


def _find_outputs(
    signature: Signature,
    kv_caches: tuple[Parameter, ...],
    sizes: dict[str, int],
    violations: list[str],
) -> dict[Result, int]:
    aliased = {p.aliased_output for p in kv_caches}
    free = [index for index in range(len(signature.results)) if index not in aliased]
    names = str(signature.outputs or Result.LOGITS).split()
    main, *others = sorted(names, key=lambda name: name == Result.HIDDEN) or [""]
    is_decoder = main == Result.LOGITS and others in ([], [Result.HIDDEN])
    if not is_decoder and signature.outputs not in ENCODER_RESULTS:
        violations.append(
            f"its outputs are named {signature.outputs!r}; name the logits, and maybe hidden, or "
            "else only an embedding or a score"
        )
        return {}
    if len(free) != len(names):
        wanted = "exactly one must: the logits" if len(names) == 1 else f"{len(names)} are named"
        violations.append(
            f"{len(free)} outputs alias no parameter, but {wanted}; return only the logits and "
            "the KV buffers, and donate those with donate_argnums"
        )
        return {}
    outputs = dict(zip(map(Result, names), free, strict=True))
    hidden = signature.results[outputs[Result.HIDDEN]] if Result.HIDDEN in outputs else None
    if hidden and (hidden.dtype != "f32" or len(hidden.dims) != 2):
        violations.append(f"the output hidden is {hidden}; return f32[T,D]")
    type = signature.results[outputs[Result(main)]]
    is_table = type.dtype in FLOATS and len(type.dims) == 2 and type.dims[1]
    if is_decoder and not is_table:
        violations.append(f"the logits are {type}; return floats of shape [L, vocab]")
    elif not is_table or (main == Result.SCORE and type.dims[1] != 1):
        violations.append(f"the {main} is {type}; return floats [L, D], with D = 1 for a score")
    elif type.dims[0] is not None:
        sizes["L"] = type.dims[0]
    return outputs


def _kind(buffer: Parameter, roles: Mapping[Role, Parameter]) -> CacheKind:
    words = re.findall(r"\w+", buffer.name or "")
    for kind, own in CACHE_ROLES.items():
        if CACHE_NAMES[kind] in words and any(role in roles for role in own):
            return kind
    return CacheKind.PAGED


def _check_kinds(
    signature: Signature,
    kinds: tuple[CacheKind, ...],
    roles: Mapping[Role, Parameter],
    violations: list[str],
) -> None:
    for kind, own in CACHE_ROLES.items():
        if len({kind in kinds, *(role in roles for role in own)}) > 1:
            violations.append(
                f"a {kind} cache needs {' and '.join(own)}, and donated buffers named "
                f"{CACHE_NAMES[kind]}; give all of those, or none"
            )
    if CacheKind.WINDOWED in kinds and not (
        isinstance(signature.window, int) and signature.window > 0
    ):
        violations.append(
            "it has windowed buffers, but states no window; give the module the integer "
            "attribute hloserve.window"
        )


def _check_kv_caches(
    kv_caches: tuple[Parameter, ...], kinds: tuple[CacheKind, ...], violations: list[str]
) -> None:
    if not kv_caches:
        violations.append(
            "no parameter aliases an output, so there are no KV buffers; donate them with "
            "donate_argnums, and return each with its shape and dtype unchanged"
        )
    for p in kv_caches:
        if (
            p.type.dtype not in DTYPES
            or not p.type.dims
            or not all(p.type.dims[1:])
            or 0 in p.type.dims
        ):
            violations.append(
                f"the KV buffer {p} must be [num_blocks, block_size, …] or flat, of 32 bits or "
                "fewer, with only its first axis symbolic; change its type"
            )
    for kind in CacheKind:
        own = [p for p, each in zip(kv_caches, kinds, strict=True) if each is kind]
        shaped = [p for p in own if len(p.type.dims) > 1]
        if kind is not CacheKind.PAGED and shaped != own:
            violations.append(f"a {kind} buffer is flat; give it two axes or more")
        shared = 1 if kind is CacheKind.STATE else 2
        if differing := [p for p in shaped if p.type.dims[:shared] != shaped[0].type.dims[:shared]]:
            violations.append(
                f"the KV buffers {shaped[0]} and {listed(differing)} differ in num_blocks or "
                "block_size; give all the same leading axes"
            )


def _check_weights(
    weights: tuple[Parameter, ...], file: WeightsFile | None, violations: list[str]
) -> None:
    faults: dict[str, list[Parameter]] = {}
    for p in weights:
        if p.type.dtype not in DTYPES or None in p.type.dims:
            fault = "must be a static tensor of 32 bits or fewer; change its type"
        elif p.name is None:
            fault = "has no name; save the program with as_text(debug_info=True)"
        elif file is not None and p.name not in file:
            fault = f"is not in {file.path.name}; save each under exactly its parameter's name"
        elif file is not None and file.type(p.name) != p.type:
            fault = (
                f"is {file.type(p.name)} in {file.path.name}; save the tensor it was traced with"
            )
        else:
            continue
        faults.setdefault(fault, []).append(p)
    violations += [f"the weight {listed(found)} {fault}" for fault, found in faults.items()]
