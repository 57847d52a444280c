"""`hloserve inspect`: what a program's parameters are for, and what the passes make of it."""

import dataclasses
import json
from collections import Counter
from pathlib import Path
from typing import Any

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.options import SessionOptions
from hloserve.hlo_tools.program import PROGRAM_SUFFIXES, Program, load_program
from hloserve.hlo_tools.rows.states import RowPlan
from hloserve.hlo_tools.scan import scan
from hloserve.hlo_tools.session_config import SessionConfig
from hloserve.kernels.pipeline import judge
from hloserve.models.resolve import resolve_bundle
from hloserve.runtime.execution import sizing
from hloserve.runtime.execution.compiler import Compiler

_LISTED_OF_A_KIND = 4  # the table shortens long runs of KV buffers and weights; JSON has them all


def run(path: Path, options: SessionOptions, as_json: bool, dump: Path | None) -> None:
    """Prints all that can be known, and then raises if the program cannot be served."""
    if path.suffix not in PROGRAM_SUFFIXES:
        path = resolve_bundle(str(path), options.block_size)
    program = load_program(path)
    report: dict[str, Any] = {"program": str(program.path), "parameters": _parameters(program)}
    try:
        _describe(report, program, sizing.resolve_options(options), dump)
    except HloserveError as error:
        report["error"] = str(error)
        raise
    finally:
        print(json.dumps(report, indent=2)) if as_json else _print_tables(report)


def describe_running(
    bundle: Path, options: SessionOptions, config: SessionConfig
) -> dict[str, Any]:
    """The same report for a session, whose sizes are settled."""
    program = load_program(bundle)
    report: dict[str, Any] = {"parameters": _parameters(program)}
    _describe_passes(report, program, options, config, None)
    return report


def _parameters(program: Program) -> list[dict[str, Any]]:
    found = scan(program.signature, program.weights)
    roles = {p.index: str(role) for role, p in found.roles.items()}
    roles |= {p.index: "KV buffer" for p in found.kv_caches}
    roles |= {p.index: "weight" for p in found.weights}
    return [
        {
            "index": p.index,
            "name": p.name,
            "type": str(p.type),
            "role": roles.get(p.index, "unresolved"),
        }
        for p in program.signature.parameters
    ]


def _describe(
    report: dict[str, Any], program: Program, options: SessionOptions, dump: Path | None
) -> None:
    budget = sizing.kv_budget_bytes(program, options, devices=None)
    if program.obstacles and not scan(program.signature, program.weights).violations:
        runnable = dataclasses.replace(program, obstacles=())  # its signature still tells all this
        report |= _fields(SessionConfig.from_program(runnable, options, budget))
    _describe_passes(
        report, program, options, SessionConfig.from_program(program, options, budget), dump
    )


def _describe_passes(
    report: dict[str, Any],
    program: Program,
    options: SessionOptions,
    config: SessionConfig,
    dump: Path | None,
) -> None:
    report |= _fields(config) | {"platform": options.platform}
    rewritten = Compiler(program, options, config).rewrite(dump=dump)
    verdict = judge(rewritten)
    report |= {"same_bits": verdict.same_bits, "warnings": verdict.warnings}
    report |= dataclasses.asdict(rewritten.rows or RowPlan())
    report["passes"] = [
        {"name": name, "changes": dict(outcome.changes), "left": dict(outcome.left)}
        for name, outcome in rewritten.outcomes.items()
    ]


def _fields(config: SessionConfig) -> dict[str, Any]:
    derived: tuple[str, ...] = ("request_distribution_index", "num_layers", "full_batch_size")
    derived += ("num_blocks", "pool_bytes")
    return {name: getattr(config, name) for name in derived} | dataclasses.asdict(config)


def _print_tables(report: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    def show(title: str, columns: list[str], rows: list[list[Any]]) -> None:
        table = Table(title=title, title_justify="left", box=None, pad_edge=False)
        for column in columns:
            table.add_column(column, overflow="fold")
        for row in rows:  # names come from the program, so they must not act as markup or escapes
            table.add_row(
                *(Text(repr(cell)[1:-1] if isinstance(cell, str) else str(cell)) for cell in row)
            )
        if rows:
            Console().print(table, "")

    show("Parameters", ["index", "role", "type", "name"], _parameter_rows(report["parameters"]))
    hidden: tuple[str, ...] = (
        "program",
        "parameters",
        "passes",
        "warnings",
        "error",
        "role_indices",
    )
    hidden += ("regions", "plain_ops")
    settings = [[name, _brief(value)] for name, value in report.items() if name not in hidden]
    show("Session", ["setting", "value"], settings)
    rows = []
    for step in report.get("passes", []):
        lines = [f"{count} × {what}" for what, count in step["changes"].items()]
        lines += [f"left {count} × {why}" for why, count in step["left"].items()]
        rows += [[step["name"] * (i == 0), line] for i, line in enumerate(lines or ["no change"])]
    show("Passes", ["pass", "effect"], rows)
    regions = Counter(
        (", ".join(region["sources"]), ", ".join(f"{n} {op}" for op, n in region["ops"].items()))
        for region in report.get("regions", [])
    )
    show("Regions compiled for one row", ["count", "source", "ops"], _counted(regions))
    plain = Counter(
        (op["source"] or "", op["op"], op["reason"]) for op in report.get("plain_ops", [])
    )
    show("Ops on the whole batch", ["count", "source", "op", "reason"], _counted(plain))
    show("Warnings", [""], [[warning] for warning in report.get("warnings", [])])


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
