"""Shows the report of `hloserve inspect` to a person."""

from collections import Counter
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

_LISTED_OF_A_KIND = 4  # the table shortens long runs of KV buffers and weights; JSON has them all
_NOT_SETTINGS = {"program", "parameters", "role_indices", "passes", "regions", "plain_ops"}
_NOT_SETTINGS |= {"warnings", "error"}


def print_tables(report: dict[str, Any]) -> None:
    _show("Parameters", ["index", "role", "type", "name"], _parameter_rows(report["parameters"]))
    settings = [
        [name, _brief(value)] for name, value in report.items() if name not in _NOT_SETTINGS
    ]
    _show("Session", ["setting", "value"], settings)
    rows = []
    for step in report.get("passes", []):
        lines = [f"{count} × {what}" for what, count in step["changes"].items()]
        lines += [f"left {count} × {why}" for why, count in step["left"].items()]
        rows += [[step["name"] * (i == 0), line] for i, line in enumerate(lines or ["no change"])]
    _show("Passes", ["pass", "effect"], rows)
    regions = Counter(
        (", ".join(region["sources"]), ", ".join(f"{n} {op}" for op, n in region["ops"].items()))
        for region in report.get("regions", [])
    )
    _show("Regions compiled for one row", ["count", "source", "ops"], _counted(regions))
    plain = Counter(
        (op["source"] or "", op["op"], op["reason"]) for op in report.get("plain_ops", [])
    )
    _show("Ops on the whole batch", ["count", "source", "op", "reason"], _counted(plain))
    _show("Warnings", [""], [[warning] for warning in report.get("warnings", [])])


def _show(title: str, columns: list[str], rows: list[list[Any]]) -> None:
    table = Table(title=title, title_justify="left", box=None, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:  # names come from the program, so they must not act as markup or escapes
        table.add_row(*(Text(repr(c)[1:-1] if isinstance(c, str) else str(c)) for c in row))
    if rows:
        Console().print(table, "")


def _counted(rows: Counter[Any]) -> list[list[Any]]:
    """Each layer repeats the same lines."""
    return [[count, *row] for row, count in rows.items()]


def _parameter_rows(parameters: list[dict[str, Any]]) -> list[list[Any]]:
    rows = []
    for role in dict.fromkeys(p["role"] for p in parameters):
        group = [p for p in parameters if p["role"] == role]
        listed = group if role == "unresolved" else group[:_LISTED_OF_A_KIND]
        rows += [[p["index"], role, p["type"], p["name"] or ""] for p in listed]
        if len(group) > len(listed):
            rows.append(["…", role, "", f"and {len(group) - len(listed)} more"])
    return rows


def _brief(value: Any) -> Any:
    if isinstance(value, dict):
        return ", ".join(f"{count} {name}" for name, count in value.items())
    if not isinstance(value, tuple):
        return value
    return (
        f"{value[0]} in every layer"
        if len(value) > 1 and len(set(value)) == 1
        else ", ".join(map(str, value))
    )
