"""Fails if a given file imports a module of hloserve that its target's dependencies lack."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path


def imports(file: str) -> Iterator[tuple[str, str]]:
    """Each imported module, with the name that is taken from it."""
    for node in ast.walk(ast.parse(Path(file).read_bytes())):
        if isinstance(node, ast.ImportFrom):
            yield from ((node.module or "", alias.name) for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names)


def is_present(module: str, name: str) -> bool:
    """A test runs in a tree that holds only what its target depends on."""
    path = Path(*module.split(".")[1:])
    if any(map(Path.exists, (Path(f"{path}.py"), path / name, path / f"{name}.py"))):
        return True
    package = path / "__init__.py"  # Bazel puts an empty one in every folder
    return package.exists() and name in package.read_text(encoding="utf-8")


missing = [
    f"{file} imports {name} from {module}, which its BUILD file does not put below it"
    for file in sys.argv[1:]
    for module, name in imports(file)
    if module.startswith("hloserve.") and not is_present(module, name)
]
sys.exit("\n".join(missing) or 0)
