"""Tells which parameter plays each role: by its name, or else by its type."""

from collections.abc import Mapping
from typing import Any

from hloserve.hlo_tools.contract import OPTIONAL_ROLES, Role
from hloserve.hlo_tools.signature import Parameter, TensorType

# Each role's shape, in the sizes of docs/programs.md. D is any width, and a table may also be flat.
ROLE_AXES = {
    Role.INPUT_IDS: ("T",),
    Role.INPUT_POSITIONS: ("T",),
    Role.QUERY_START_LOC: ("R+1",),
    Role.SEQ_LENS: ("R",),
    Role.BLOCK_TABLES: ("R", "P"),
    Role.REQUEST_DISTRIBUTION: ("3",),
    Role.LOGITS_INDICES: ("L",),
    Role.WINDOW_BLOCK_TABLES: ("R", "P"),
    Role.STATE_READS: ("R",),
    Role.STATE_WRITES: ("T",),
    Role.INPUT_EMBEDS: ("T", "D"),
    Role.TOKEN_TYPE_IDS: ("T",),
    Role.ADAPTER_IDS: ("T",),
    Role.EMBEDS_MASK: ("T",),
    Role.ROPE_POSITIONS: ("T", "3"),
    Role.IMAGE_PLACES: ("T", "4"),
    Role.PATCH_START_LOC: ("R+1",),
}
_MAX_LISTED = 8


def role_dtype(role: Role) -> str:
    return "f32" if role is Role.INPUT_EMBEDS else "i32"


def role_shape(role: Role, sizes: Mapping[str, Any]) -> tuple[Any, ...]:
    """`sizes` are numbers, or JAX's symbolic ones."""
    sizes = {**sizes, "R+1": sizes["R"] + 1}
    return tuple(int(axis) if axis.isdigit() else sizes[axis] for axis in ROLE_AXES[role])


def last_component(name: str) -> str:
    """`seq_lens`, for `metadata['seq_lens']` and `metadata.seq_lens`."""
    for quote in "'\"":
        if name.endswith(f"{quote}]"):
            return name[:-2].rpartition(f"[{quote}")[2]
    return name.rpartition(".")[2]


def _implied_sizes(role: Role, type: TensorType, known: Mapping[str, int]) -> dict[str, int] | None:
    """What `type` says of the sizes if it plays `role`, or None if it cannot."""
    implied: dict[str, int | None]
    match ROLE_AXES[role], type.dims:
        case ("T", axis), (length, int(width)) if axis in ("D", str(width)):
            implied = {"T": length}
        case ("R", "P"), (rows, pages):
            implied = {"R": rows, "P": pages}
        case ("R", "P"), (length,):
            if length is not None and (length == 0 or length % known.get("R", 1)):
                return None
            implied = {"P": length // known["R"] if length and "R" in known else None}
        case ("R+1",), (length,):
            implied = {"R": None if length is None else length - 1}
        case ("3",), (None | 3,):
            implied = {}
        case ("T" | "R" | "L" as axis,), (length,):
            implied = {axis: length}
        case _:
            return None
    fixed = {name: size for name, size in implied.items() if size is not None}
    agrees = all(size > 0 and known.get(name, size) == size for name, size in fixed.items())
    return fixed if type.dtype == role_dtype(role) and agrees else None


def resolve_roles(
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
                f"{role} is ambiguous: {listed(named)} have its name; rename all but one"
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
            violations.append(f"{role} is ambiguous: it could be {listed(found)}; name one {role}")
        else:
            violations.append(
                f"{role} is missing: no parameter has that name or can be "
                f"{_expected(role, sizes)}; add it, and pass keep_unused=True to jax.jit"
            )
        disputed += found
    return roles, disputed


def _expected(role: Role, sizes: Mapping[str, int]) -> str:
    axes = ",".join(ROLE_AXES[role])
    known = " and ".join(f"{name} = {size}" for name, size in sizes.items() if name in axes)
    flat = " or i32[R*P]" if axes == "R,P" else ""
    return f"{role_dtype(role)}[{axes}]{flat}" + (f" with {known}" if known else "")


def listed(parameters: list[Parameter]) -> str:
    rest = len(parameters) - _MAX_LISTED
    return ", ".join(map(str, parameters[:_MAX_LISTED])) + (f" and {rest} more" if rest > 0 else "")
