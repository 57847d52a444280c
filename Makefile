# Each target sets up what it needs in .venv. It takes Python 3.14 or newer, and a C++20 compiler.
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
# More arguments for `hloserve serve` or pytest, such as ARGS=--port=8080 or ARGS=tests/runtime.
ARGS ?=

BIN := .venv/bin
INSTALL := -m pip install -qq --disable-pip-version-check
LOCKED := $(BIN)/python $(INSTALL) --require-hashes --no-deps
# CMake would otherwise remember a launcher, such as the ccache of a CI run, after it is gone.
EDITABLE := $(INSTALL) --no-build-isolation --no-deps --editable . \
  --config-settings=cmake.define.CMAKE_CXX_COMPILER_LAUNCHER=$(CMAKE_CXX_COMPILER_LAUNCHER)
NATIVE := $(wildcard kernels/cpu/native/*)
POOL_STRESS := tests/kernels/cpu/pool_stress.cc
# The folder itself is listed, as its time changes when a file is removed.
KERNEL_INPUTS := CMakeLists.txt pyproject.toml kernels/cpu/native $(NATIVE)
ARM := build/arm
ARM_TESTS := $(patsubst %,tests/kernels/cpu/test_%.py,linear attention delta rowwise sampling) \
  tests/kernels/cpu/test_stored.py::test_a_matrix_keeps_its_values_and_size_and_a_row_its_bits
CUDA := build/cuda
CUDA_TESTS := $(wildcard $(addprefix tests/kernels/accelerator/,compile_for_h100.py test_*.py))
# A build that exists only to be tested leaves out the instruction sets that this processor lacks.
UNRUNNABLE = $(shell grep -qw avx_vnni /proc/cpuinfo || echo avxvnni; \
  grep -qw avx512_vnni /proc/cpuinfo || echo avx512)
DEVELOPMENT := \# Needed only for development

# Test packages are installed without bytecode, since the tests import little of them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve install test test-quick test-sanitized test-threads test-clang test-arm test-cuda \
  unrunnable lint format lock clean
.NOTPARALLEL:  # two runs of pip must not share an environment

serve: install
	$(BIN)/hloserve serve --model="$(MODEL)" $(ARGS)

install: .venv/.hloserve

test: install .venv/.torch
	$(BIN)/pytest $(ARGS)

test-quick: install .venv/.development
	$(BIN)/pytest -m "not slow" --numprocesses=2 --dist=loadfile $(ARGS)

# Python is not instrumented, so the sanitizer has to be loaded first, and it leaks by design.
# The sanitizer must also find the C++ library at once, to intercept exceptions.
test-sanitized: .venv-sanitized/.hloserve
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0 .venv-sanitized/bin/python -m pytest \
	  --capture=sys $(or $(ARGS),tests/kernels/cpu)

# ThreadSanitizer cannot start where addresses are randomised over too many bits.
test-threads:
	@mkdir -p build
	$(CXX) -std=c++20 -O1 -g -Wall -Wno-psabi -fsanitize=thread -pthread -Ikernels/cpu/native \
	  $(POOL_STRESS) kernels/cpu/native/parallel.cc -o build/pool_stress
	setarch -R build/pool_stress

test-clang: .venv-clang/.hloserve
	.venv-clang/bin/python -m pytest $(or $(ARGS),tests/kernels/cpu tests/formats)

# For x86-64 machines. It needs qemu-user, g++-aarch64-linux-gnu and micromamba. The two builds
# differ only in their integer products. XLA's YNNPACK, which the references would use, crashes
# under emulation.
test-arm: $(ARM)/.python .venv/.development
	$(BIN)/cmake -S . -B $(ARM)/kernels -G Ninja -DCMAKE_MAKE_PROGRAM=$(CURDIR)/$(BIN)/ninja \
	  -DPython_EXECUTABLE=$(CURDIR)/$(BIN)/python \
	  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CXX_COMPILER_LAUNCHER=
	$(BIN)/cmake --build $(ARM)/kernels --parallel 2
	rm -rf $(ARM)/site/hloserve && cp --recursive --dereference src/hloserve $(ARM)/site
	$(BIN)/cmake --install $(ARM)/kernels --prefix $(ARM)/site
	XLA_FLAGS=--xla_cpu_experimental_ynn_fusion_type= PYTHONPATH=$(ARM)/site \
	  qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu \
	  $(ARM)/python/bin/python3.14 -m pytest --confcutdir=tests/kernels \
	  $(or $(ARGS),$(ARM_TESTS) -k 'not baseline or int4 or int8')

# With no GPU: compiles for an H100, and runs the GPU kernels in Pallas's interpreter.
test-cuda: .venv-cuda/.hloserve
	JAX_PLATFORMS=cpu PYTHONPATH=$(CUDA) .venv-cuda/bin/python -m pytest \
	  $(or $(ARGS),$(CUDA_TESTS) -k 'cuda or h100')

unrunnable:
	@echo $(UNRUNNABLE)

lint: .venv/.development
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(NATIVE) $(POOL_STRESS)
	PYTHONPATH=src $(BIN)/lint-imports
	$(BIN)/mypy

format: .venv/.development
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE) $(POOL_STRESS)

# Resolves everything together, then puts what `make serve` needs first. ARGS=--upgrade renews all.
COMPILE := $(BIN)/uv pip compile --quiet --universal --python-version=3.14 --fork-strategy=fewest \
  --generate-hashes --no-header --no-annotate pyproject.toml --group=build
lock: .venv/.development
	cp requirements.lock .venv/all.txt
	$(COMPILE) --group=test --group=reference --group=tools --output-file=.venv/all.txt $(ARGS)
	$(COMPILE) --constraint=.venv/all.txt > .venv/serve.txt
	{ echo '# Written by `make lock`'; cat .venv/serve.txt; echo '$(DEVELOPMENT)'; \
	  awk '/^[a-z0-9]/ { pin = $$0 } NR == FNR { served[pin]; next } !(pin in served)' \
	    .venv/serve.txt .venv/all.txt; } > requirements.lock

clean:
	rm -rf .venv .venv-* build dist

.venv/.locked: requirements.lock
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 14) or sys.exit("set PYTHON to 3.14 or newer")'
	@echo 'Installing the dependencies into .venv'
	@$(PYTHON) -m venv --clear .venv
	@sed '/^$(DEVELOPMENT)/q' $< | $(LOCKED) --requirement /dev/stdin
	@touch $@

.venv/.development: .venv/.locked
	@echo 'Installing the development tools'
	@$(LOCKED) --no-compile --requirement requirements.lock
	@touch $@

# torch is outside the lock, so that pip may take a CPU-only build where it is offered one.
.venv/.torch: .venv/.development
	@echo 'Installing torch, which the tests compare with'
	@$(BIN)/python $(INSTALL) --no-compile torch==2.16.0
	@touch $@

.venv/.hloserve: .venv/.locked $(KERNEL_INPUTS)
	@echo 'Building the kernels'
	@$(BIN)/python $(EDITABLE) --config-settings=build-dir=build/kernels
	@touch $@

# Bytecode is made here, since emulation would take ten times as long over it.
$(ARM)/.python: requirements.lock | .venv/.development
	@echo 'Installing Python and JAX for Arm'
	@rm -rf $(ARM)
	@micromamba create --quiet --yes --prefix $(CURDIR)/$(ARM)/python --platform linux-aarch64 \
	  --channel conda-forge --no-pyc python=3.14
	@$(BIN)/uv pip install --quiet --target $(ARM)/site --python-version 3.14 \
	  --python-platform aarch64-manylinux_2_31 --constraint $< --requirement pyproject.toml pytest
	@$(BIN)/python -m compileall -q -x '/(tests?|site-packages|idlelib|lib2to3)/' \
	  $(ARM)/python/lib/python3.14 $(addprefix $(ARM)/site/,jax jaxlib numpy _pytest)
	@touch $@

# The newest JAX that the `cuda` extra takes. Of CUDA, compiling needs only ptxas.
$(CUDA)/.jax: requirements.lock | .venv/.development
	@echo 'Installing JAX for CUDA'
	@rm -rf $(CUDA)
	@$(BIN)/uv pip install --quiet --no-cache --no-deps --python $(BIN)/python --target $(CUDA) \
	  $(addsuffix ==0.12.1,jax jaxlib jax-cuda12-plugin jax-cuda12-pjrt) nvidia-cuda-nvcc-cu12==12.9.86
	@touch $@

# These environments borrow all but hloserve from .venv.
DEFINE := --config-settings=cmake.define.
SETTINGS_sanitized = $(DEFINE)SANITIZE=address,undefined $(DEFINE)WITHOUT='$(UNRUNNABLE)' \
  --config-settings=install.strip=false
SETTINGS_clang := $(DEFINE)CMAKE_CXX_COMPILER=clang++ $(DEFINE)CMAKE_CXX_FLAGS=-Werror
SETTINGS_cuda = $(DEFINE)WITHOUT='$(UNRUNNABLE)'
# That JAX refuses kernels that were built with a later one's headers.
.venv-cuda/.hloserve: private export PYTHONPATH := $(abspath $(CUDA))
.venv-cuda/.hloserve: $(CUDA)/.jax
.venv-%/.hloserve: .venv/.development $(KERNEL_INPUTS)
	@echo 'Building the $* kernels'
	@$(BIN)/python -m venv --clear --without-pip $(@D)
	@realpath .venv/lib/*/site-packages > "$$(echo $(@D)/lib/*/site-packages)/borrowed.pth"
	@$(@D)/bin/python $(EDITABLE) --ignore-installed --config-settings=build-dir=build/$* \
	  $(SETTINGS_$*)
	@touch $@
