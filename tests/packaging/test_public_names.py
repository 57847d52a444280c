"""What the packages export."""

import importlib
import inspect

import pytest


@pytest.mark.parametrize("package", ["", ".hlo_tools", ".models", ".runtime"])
def test_a_public_signature_can_be_read_though_its_types_are_imported_late(package):
    module = importlib.import_module(f"hloserve{package}")
    exported = [getattr(module, name) for name in module.__all__]
    classes = [each for each in exported if inspect.isclass(each)]
    members = [member for each in classes for member in vars(each).items()]
    functions = exported + [f for name, f in members if name == "__init__" or name[0] != "_"]
    assert [inspect.signature(each) for each in functions if inspect.isfunction(each)]
