"""A layer of the package, with a library for each of its parts."""

def layer(name, visibility, order = [], deps = [], data = []):
    """Declares the library `name`, and a test that each part imports only what lies below it.

    Args:
        name: The layer's folder.
        visibility: The packages that may depend on it.
        order: Its folders and modules, highest first, as in pyproject.toml. Those joined by "|"
            do not know each other. With no order, the layer is one part.
        deps: The layers below it.
        data: Files that it loads.
    """
    below = deps
    for level in reversed(order):
        parts = level.split(" | ")
        for part in parts:
            sources = native.glob([part + ".py", part + "/**/*.py"], allow_empty = True)
            _part("{}.{}".format(name, part), sources, below, [], ["//visibility:private"])
        below = [":{}.{}".format(name, part) for part in parts]
    _part(name, ["__init__.py"] if order else native.glob(["**/*.py"]), below, data, visibility)

def _part(name, srcs, deps, data, visibility):
    native.py_library(name = name, srcs = srcs, deps = deps, data = data, visibility = visibility)
    native.py_test(
        name = name + ".imports",
        size = "small",
        srcs = ["//bazel:check_imports.py"],
        main = "//bazel:check_imports.py",
        args = [native.package_name() + "/" + source for source in srcs],
        deps = [":" + name],
    )
