"""Importing this turns off the optimiser for what tests compile with `jax.jit`, or run eagerly.

Those are references and interpreters, which run too briefly to repay it. All that the runtime
compiles, and all on an accelerator, is compiled as a user's is.
"""

import traceback
from functools import partial

import jax
from jax._src import compiler
from jax.extend import backend
from jax.extend.backend import get_compile_options  # sessions use this name, which stays as it is

NO_LLVM_PASSES = {"xla_backend_optimization_level": 0}
_QUICKEST = NO_LLVM_PASSES | {"xla_cpu_opt_preset": "CPU_OPT_PRESET_FAST_COMPILE"}


def compile_sessions_with(monkeypatch, options):
    monkeypatch.setattr(
        backend, "get_compile_options", partial(get_compile_options, env_options_overrides=options)
    )


def _unoptimized(*arguments, env_options_overrides=None, **settings):
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    is_runtimes = any(name.startswith("hloserve.runtime") for name in callers)
    options = {} if is_runtimes or jax.default_backend() != "cpu" else _QUICKEST
    options = options | (env_options_overrides or {})
    return get_compile_options(*arguments, env_options_overrides=options, **settings)


compiler.get_compile_options = _unoptimized
