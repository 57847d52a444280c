"""Repositories for the Python packages. PYTHON names the interpreter, as it does for make."""

_INSTALL = ["-m", "pip", "install", "--quiet", "--no-compile"]

_LOCKED_BUILD = """
load("@bazel_tools//tools/python:toolchain.bzl", "py_runtime_pair")

py_runtime(
    name = "runtime",
    files = ["requirements.lock"],  # so that a new lock runs the tests again
    interpreter = "python",
    python_version = "PY3",
    stub_shebang = "#!{python}",
)

py_runtime_pair(
    name = "runtimes",
    py3_runtime = ":runtime",
)

toolchain(
    name = "toolchain",
    toolchain = ":runtimes",
    toolchain_type = "@bazel_tools//tools/python:toolchain_type",
)

cc_library(
    name = "xla_ffi",
    hdrs = glob(["include/xla/ffi/api/*.h"]),
    includes = ["include"],
    visibility = ["@hloserve//kernels/cpu:__pkg__"],
)
"""

_TORCH_BUILD = """
py_library(
    name = "reference_torch",
    srcs = ["sitecustomize.py"],
    imports = ["."],
    visibility = ["@hloserve//tests:__pkg__"],
)
"""

def _run(ctx, *command):
    result = ctx.execute(command, environment = {"PYTHONDONTWRITEBYTECODE": ""}, timeout = 3600)
    if result.return_code:
        fail("{} failed:\n{}".format(command, result.stderr))
    return result.stdout.strip()

def _locked_python(ctx):
    python = ctx.path("venv/bin/python")
    ctx.file("requirements.lock", ctx.read(ctx.attr.lock), executable = False)
    ctx.report_progress("Installing the packages of requirements.lock")
    _run(ctx, ctx.getenv("PYTHON", "python3"), "-m", "venv", "venv")
    _run(ctx, python, *_INSTALL + ["--require-hashes", "--no-deps", "-r", "requirements.lock"])

    # Tests cannot write bytecode from their sandbox. Importing compiles just the part they use.
    _run(ctx, python, "-c", "import fastapi, flax.nnx, hypothesis, openai, pytest, uvicorn")
    ctx.symlink(_run(ctx, python, "-c", "import jax; print(jax.ffi.include_dir())"), "include")
    ctx.file("python", "#!/bin/sh\nexec '{}' \"$@\"\n".format(python))
    ctx.file("BUILD", _LOCKED_BUILD.format(python = python))

def _reference_torch(ctx):
    python = ctx.path(Label("@locked_python//:python"))
    ctx.report_progress("Installing " + ctx.attr.requirement)
    _run(ctx, python, *_INSTALL + ["--target=packages", ctx.attr.requirement])

    # This goes last on the path, so the locked versions of torch's dependencies win.
    packages = repr(str(ctx.path("packages")))
    ctx.file("sitecustomize.py", "import site\n\nsite.addsitedir({})\n".format(packages))
    ctx.file("BUILD", _TORCH_BUILD)

locked_python = repository_rule(_locked_python, attrs = {"lock": attr.label(mandatory = True)})

reference_torch = repository_rule(
    _reference_torch,
    attrs = {"requirement": attr.string(mandatory = True)},
)
