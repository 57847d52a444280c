"""Facts that more than one build file must state."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import hloserve
from hloserve.hlo_tools import contract

ROOT = Path(__file__).parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
DEPENDENCIES = PYPROJECT["project"]["dependencies"]
GROUPS = PYPROJECT["dependency-groups"]
LOCK = (ROOT / "requirements.lock").read_text()
SERVING_LOCK = LOCK.partition("# Needed only for development")[0]


def needed(lines, python):
    """The requirements that apply under that version of Python, by name."""
    versions = {"python_version": python, "python_full_version": f"{python}.0"}
    applying = (r for r in map(Requirement, lines) if not r.marker or r.marker.evaluate(versions))
    return {canonicalize_name(requirement.name): requirement.specifier for requirement in applying}


def pins(lock, python="3.14"):
    lines = re.findall(r"^([\w-]+==.*) \\$", lock, re.MULTILINE)
    return {name: str(pin).removeprefix("==") for name, pin in needed(lines, python).items()}


def name_of(requirement):
    return canonicalize_name(Requirement(requirement).name)


@pytest.mark.parametrize(
    ("lock", "requirements"),
    [
        (SERVING_LOCK, DEPENDENCIES + GROUPS["build"]),
        (LOCK, [line for group in GROUPS.values() for line in group]),
    ],
    ids=["serving", "development"],
)
@pytest.mark.parametrize("python", ["3.14", "3.15"])
def test_lock_satisfies_pyproject(lock, requirements, python):
    locked = pins(lock, python)
    for line in requirements:
        for name, allowed in needed([line], python).items():
            assert name in locked and locked[name] in allowed, f"{line}: run `make lock`"


def test_the_kernels_are_built_against_the_oldest_jaxlib_that_is_allowed():
    (pinned,) = needed(PYPROJECT["build-system"]["requires"], "3.14")["jaxlib"]
    assert pinned.operator == "=="
    assert f">={pinned.version}" in map(str, needed(DEPENDENCIES, "3.14")["jaxlib"])


def test_cmake_is_asked_for_a_version_that_has_command_error_is_fatal():
    minimum = re.search(r"VERSION (\d+)\.(\d+)", (ROOT / "CMakeLists.txt").read_text())
    assert tuple(map(int, minimum.groups())) >= (3, 19)


def test_lock_holds_only_hashed_pins_and_so_names_no_host():
    for entry in LOCK.replace("\\\n", "").splitlines():
        assert re.fullmatch(r"#.*|[\w-]+==[^/]+?( +--hash=sha256:\w{64})+", entry), entry


def test_serving_installs_no_reference():
    assert not {"torch", "transformers"} & pins(SERVING_LOCK).keys()


def test_every_imported_package_is_a_dependency():
    declared = {name_of(line) for line in DEPENDENCIES} | {"pydantic-core"}  # pydantic pins it
    providers = packages_distributions()
    layers = Path(contract.__file__).parents[1]
    for layer in ("cli", "common", "hlo_tools", "kernels", "models", "runtime", "serving"):
        for path in (layers / layer).rglob("*.py"):
            for module in imported_packages(path) - {"hloserve", *sys.stdlib_module_names}:
                assert declared & set(map(canonicalize_name, providers[module])), (path, module)


def imported_packages(path):
    modules = []
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            modules.append(node.module)
    return {module.partition(".")[0] for module in modules}


def test_package_knows_its_version():
    assert hloserve.__version__ == PYPROJECT["project"]["version"]


def test_make_and_bazel_install_the_same_torch():
    make, bazel = (
        re.findall(r"torch==[\d.]+", (ROOT / name).read_text())
        for name in ("Makefile", "WORKSPACE")
    )
    assert make and make == bazel


def test_bazel_and_cmake_give_the_compiler_the_same_flags():
    bazel = {
        node.targets[0].id: ast.literal_eval(node.value)
        for node in ast.parse((ROOT / "kernels/cpu/BUILD").read_text()).body
        if isinstance(node, ast.Assign)
    }
    cmake = (ROOT / "CMakeLists.txt").read_text()
    builds = re.findall(r"add_kernels\((\w+) (-[^)]+)\)", cmake)
    assert {build: flags.split() for build, flags in builds} == bazel["INSTRUCTION_SETS"]
    assert re.search(r"PRIVATE (-[^$]+)\$\{ARGN\}", cmake)[1].split() == bazel["FLAGS"]


@pytest.mark.parametrize("layer", ["models", "runtime", "serving"])
def test_bazel_and_import_linter_give_a_layer_the_same_order(layer):
    nodes = ast.walk(ast.parse((ROOT / layer / "BUILD").read_text()))
    (order,) = (node.value for node in nodes if getattr(node, "arg", None) == "order")
    contracts = PYPROJECT["tool"]["importlinter"]["contracts"]
    (inside,) = (each for each in contracts if each.get("containers") == [f"hloserve.{layer}"])
    assert ast.literal_eval(order) == inside["layers"]
