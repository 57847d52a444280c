"""`hloserve inspect`: what a program's parameters are for, and what the passes make of it."""

import dataclasses
import json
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
        _show(report, as_json)


def describe_running(
    bundle: Path, options: SessionOptions, config: SessionConfig
) -> dict[str, Any]:
    """The same report for a session, whose sizes are settled."""
    program = load_program(bundle)
    report: dict[str, Any] = {"parameters": _parameters(program)}
    _describe_passes(report, program, options, config, None)
    return report


def _show(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        return print(json.dumps(report, indent=2))
    from hloserve.cli.inspect_tables import print_tables  # `serve` need not wait for rich

    return print_tables(report)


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
