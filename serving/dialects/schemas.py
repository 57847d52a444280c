"""What a tool's schema says about values that are written without their type."""

from collections.abc import Mapping
from typing import Any

from hloserve.serving.dialects.forms import Schema, json_type
from hloserve.serving.dialects.literals import parse_value

_MAX_VISITS = 256  # references can loop, and can fan out


def referent(reference: Any, root: Schema) -> Schema | None:
    """What a `$ref` within the schema points to."""
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    found: Any = root
    for key in reference.split("/")[1:]:
        found = as_schema(found).get(key.replace("~1", "/").replace("~0", "~"))
    return found if isinstance(found, Mapping) else None


def as_schema(value: Any) -> Schema:
    return value if isinstance(value, Mapping) else {}


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []


def argument_types(root: Schema, key: str) -> set[str]:
    """The JSON types that the schema names for one argument; integers are numbers."""
    objects = _branches([root], root)
    listed = [as_schema(each.get("properties")).get(key) for each in objects]
    types = set()
    for each in _branches(listed if any(listed) else [root.get("additionalProperties")], root):
        kinds = as_list(each.get("type")) or [each.get("type")]
        types |= {kind for kind in kinds if isinstance(kind, str)}
        values = [each["const"]] if "const" in each else as_list(each.get("enum"))
        types |= {"string" if isinstance(value, str) else "other" for value in values}
    return {"number" if kind == "integer" else kind for kind in types}


def typed(text: str, types: set[str]) -> Any:
    """The text stays a string if that is allowed and it spells no other type that is."""
    if types == {"string"}:
        return text
    try:
        value = parse_value(text)
    except ValueError:
        return text
    if isinstance(value, str) and (not types or "string" in types):
        return text
    return text if "string" in types and not {json_type(value), "other"} & types else value


def _branches(schemas: list[Any], root: Schema) -> list[Schema]:
    """The schemas, and all that they refer to or combine."""
    found = [each for each in schemas if isinstance(each, Mapping)]
    for each in found:
        more = [referent(each.get("$ref"), root)]
        more += [item for key in ("anyOf", "oneOf", "allOf") for item in as_list(each.get(key))]
        found += [item for item in more if isinstance(item, Mapping)][: _MAX_VISITS - len(found)]
        if len(found) >= _MAX_VISITS:
            break
    return found
