"""Finds what each parameter of a program is for, or every way in which it breaks the contract."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from hloserve.hlo_tools.bundle import WeightsFile
from hloserve.hlo_tools.contract import (
    CACHE_NAMES,
    CACHE_ROLES,
    ENCODER_RESULTS,
    OPTIONAL_ROLES,
    CacheKind,
    Result,
    Role,
)
from hloserve.hlo_tools.signature import DTYPES, FLOATS, Parameter, Signature, TensorType

ROLE_TYPES = {
    Role.INPUT_IDS: "i32[T]",
    Role.INPUT_POSITIONS: "i32[T]",
    Role.QUERY_START_LOC: "i32[R+1]",
    Role.SEQ_LENS: "i32[R]",
    Role.BLOCK_TABLES: "i32[R,P] or i32[R*P]",
    Role.REQUEST_DISTRIBUTION: "i32[3]",
    Role.LOGITS_INDICES: "i32[L]",
    Role.WINDOW_BLOCK_TABLES: "i32[R,P] or i32[R*P]",
    Role.STATE_READS: "i32[R]",
    Role.STATE_WRITES: "i32[T]",
    Role.INPUT_EMBEDS: "f32[T,D]",
    Role.TOKEN_TYPE_IDS: "i32[T]",
    Role.ADAPTER_IDS: "i32[T]",
    Role.EMBEDS_MASK: "i32[T]",
    Role.ROPE_POSITIONS: "i32[T,3]",
    Role.IMAGE_PLACES: "i32[T,4]",
    Role.PATCH_START_LOC: "i32[R+1]",
}
# For each role but the tables, the size that its length gives, and by how much it exceeds it.
ROLE_LENGTHS = {
    Role.INPUT_IDS: ("T", 0),
    Role.INPUT_POSITIONS: ("T", 0),
    Role.QUERY_START_LOC: ("R", 1),
    Role.SEQ_LENS: ("R", 0),
    Role.REQUEST_DISTRIBUTION: ("3", 0),
    Role.LOGITS_INDICES: ("L", 0),
    Role.STATE_READS: ("R", 0),
    Role.STATE_WRITES: ("T", 0),
    Role.INPUT_EMBEDS: ("T", 0),
    Role.TOKEN_TYPE_IDS: ("T", 0),
    Role.ADAPTER_IDS: ("T", 0),
    Role.EMBEDS_MASK: ("T", 0),
    Role.ROPE_POSITIONS: ("T", 0),
    Role.IMAGE_PLACES: ("T", 0),
    Role.PATCH_START_LOC: ("R", 1),
}
ROLE_WIDTHS = {Role.INPUT_EMBEDS: None, Role.ROPE_POSITIONS: 3, Role.IMAGE_PLACES: 4}  # or any
_MAX_LISTED = 8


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
    sizes = {"3": 3}
    outputs = _find_outputs(signature, kv_caches, sizes, violations)
    roles, disputed = _resolve_roles(others, weights_file or {}, sizes, violations)
    kinds = tuple(_kind(p, roles) for p in kv_caches)
    if signature.outputs not in ENCODER_RESULTS:
        _check_kv_caches(kv_caches, kinds, violations)
    elif kv_caches:
        violations.append(f"it returns {signature.outputs}, so it can have no caches; donate none")
    _check_kinds(signature, kinds, roles, violations)
    taken = {p.index for p in (*roles.values(), *disputed)}
    weights = tuple(p for p in others if p.index not in taken)
    _check_weights(weights, weights_file, violations)
    del sizes["3"]
    return Scan(roles, kv_caches, kinds, weights, outputs, sizes, tuple(violations))


def last_component(name: str) -> str:
    """`seq_lens`, for `metadata['seq_lens']` and `metadata.seq_lens`."""
    for quote in "'\"":
        if name.endswith(f"{quote}]"):
            return name[:-2].rpartition(f"[{quote}")[2]
    return name.rpartition(".")[2]


def _implied_sizes(role: Role, type: TensorType, known: Mapping[str, int]) -> dict[str, int] | None:
    """What `type` says of the sizes if it plays `role`, or None if it cannot."""
    implied: dict[str, int | None]
    match type.dims:
        case (length, int(width)) if ROLE_WIDTHS.get(role, 0) in (None, width):
            implied = {"T": length}
        case _ if role in ROLE_WIDTHS:
            return None
        case (rows, pages) if role not in ROLE_LENGTHS:
            implied = {"R": rows, "P": pages}
        case (length,) if role not in ROLE_LENGTHS:
            if length is not None and (length == 0 or length % known.get("R", 1)):
                return None
            implied = {"P": length // known["R"] if length and "R" in known else None}
        case (length,):
            name, excess = ROLE_LENGTHS[role]
            implied = {name: None if length is None else length - excess}
        case _:
            return None
    fixed = {name: size for name, size in implied.items() if size is not None}
    agrees = all(size > 0 and known.get(name, size) == size for name, size in fixed.items())
    return fixed if type.dtype == ROLE_TYPES[role][:3] and agrees else None


def _resolve_roles(
    parameters: list[Parameter],
    stored: Mapping[str, object],
    sizes: dict[str, int],
    violations: list[str],
) -> tuple[dict[Role, Parameter], list[Parameter]]:
    """Returns the roles, and the parameters that a violation already covers."""
    roles, unnamed, disputed = {}, [], []
    by_name: dict[str, list[Parameter]] = {}
    for parameter in parameters:
        by_name.setdefault(last_component(parameter.name or ""), []).append(parameter)
    for role in Role:
        named = by_name.get(role, [])
        if not named:
            unnamed += [] if role in OPTIONAL_ROLES else [role]
        elif len(named) > 1:
            violations.append(
                f"{role} is ambiguous: {_list(named)} have its name; rename all but one"
            )
        elif (implied := _implied_sizes(role, named[0].type, sizes)) is None:
            violations.append(f"{named[0]} must be {_expected(role, sizes)}; change its type")
        else:
            roles[role] = named[0]
            sizes |= implied
        disputed += named

    free = [
        p
        for p in parameters
        if p.type.dtype == "i32" and p not in disputed and p.name not in stored
    ]

    def candidates(role: Role) -> list[Parameter]:
        return [p for p in free if _implied_sizes(role, p.type, sizes) is not None]

    # Each certain role fixes a size or takes a candidate away, which may make another certain.
    while certain := next((role for role in unnamed if len(candidates(role)) == 1), None):
        (roles[certain],) = candidates(certain)
        unnamed.remove(certain)
        free.remove(roles[certain])
        for role, parameter in roles.items():  # a flat table gives P only once R is known
            if (implied := _implied_sizes(role, parameter.type, sizes)) is None:
                violations.append(f"{parameter} must be {_expected(role, sizes)}; change its type")
            sizes |= implied or {}
    for role in unnamed:
        if found := candidates(role):
            violations.append(f"{role} is ambiguous: it could be {_list(found)}; name one {role}")
        else:
            violations.append(
                f"{role} is missing: no parameter has that name or can be "
                f"{_expected(role, sizes)}; add it, and pass keep_unused=True to jax.jit"
            )
        disputed += found
    return roles, disputed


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
                f"the KV buffers {shaped[0]} and {_list(differing)} differ in num_blocks or "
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
    violations += [f"the weight {_list(found)} {fault}" for fault, found in faults.items()]


def _expected(role: Role, sizes: Mapping[str, int]) -> str:
    known = [
        f"{name} = {size}"
        for name, size in sizes.items()
        if name in ROLE_TYPES[role] and name != "3"
    ]
    return ROLE_TYPES[role] + (f" with {' and '.join(known)}" if known else "")


def _list(parameters: list[Parameter]) -> str:
    rest = len(parameters) - _MAX_LISTED
    return ", ".join(map(str, parameters[:_MAX_LISTED])) + (f" and {rest} more" if rest > 0 else "")
