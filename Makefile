PYTHON ?= python3
BIN := .venv/bin
KIT ?= build/gpu-kit
RESULTS ?= build/gpu-check.json
CXX_TESTS := $(BIN)/cmake -S . -G Ninja -DMBUILD_CXX_TESTS=ON --log-level=WARNING
export PATH := $(CURDIR)/$(BIN):$(PATH)
unexport MAKEFLAGS # ninja cannot join this make's pool of jobs
unexport PYTHONDONTWRITEBYTECODE # or every process that a test starts compiles torch again
CXX_SOURCES := $(shell find benchmarks plugins runtime tests -name '*.h' -o -name '*.cpp')
# torch and NumPy get one thread, since their idle threads would spin on the other worker's core.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-quick test-clients soak fuzz sanitize test-arm lint format wheels gpu-kit gpu-check recipes prebuilt nightly

demo: .venv/.built
	$(BIN)/mbuild compile HuggingFaceTB/SmolLM2-135M-Instruct -o engines/demo
	$(BIN)/mbuild run engines/demo "Why is the sky blue?" --max-tokens 120

test: .venv/.built
	$(PYTEST) -m "not clients" --ignore tests/clients

# tests/support/tiers.py chooses these tests.
test-quick: .venv/.built
	$(PYTEST) -m "quick and not clients" --ignore tests/clients

test-clients: .venv/.built .venv/.clients
	$(BIN)/pytest -q -m clients

soak: .venv/.built
	$(BIN)/pytest -qs tests/serving/test_soak.py --soak 100000

fuzz: .venv/.built
	$(BIN)/pytest -qs tests/grammar/test_fuzz.py --fuzz 20000

sanitize: .venv/.tools
	$(CXX_TESTS) -B build/sanitize -DMBUILD_SANITIZE=ON
	$(BIN)/cmake --build build/sanitize
	build/sanitize/thread_pool_test
	build/sanitize/engine_test
	build/sanitize/kernel_test

# This needs Debian's g++-aarch64-linux-gnu and qemu-user. BUILD_TYPE=Release optimizes as a wheel does.
test-arm: .venv/.tools
	$(CXX_TESTS) -B build/arm -DCMAKE_BUILD_TYPE=$(BUILD_TYPE) -DCMAKE_EXE_LINKER_FLAGS=-static \
		-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
	$(BIN)/cmake --build build/arm
	qemu-aarch64 -cpu cortex-a53 build/arm/kernel_test neon
	qemu-aarch64 -cpu neoverse-n1 build/arm/kernel_test neon_dotprod
	qemu-aarch64 -cpu max,sve=off build/arm/kernel_test neon_bf16

lint: .venv/.built
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)
	$(BIN)/lint-imports

# The runtime's wheel is cut from the full one, so the C++ is compiled once.
wheels:
	rm -f dist/mbuild_engines-*.whl dist/mbuild_runtime-*.whl
	$(PYTHON) -m pip wheel -q --no-deps -w dist .
	$(PYTHON) .ci/runtime_wheel.py dist/mbuild_engines-*.whl

# For a host with no network, run this first on a machine that has one, and copy the whole tree.
gpu-kit: .venv/.built
	PYTHONPATH=benchmarks $(BIN)/python -m gpu_check.kit $(KIT) \
		$${TARGET:+--target "$$TARGET"} $${HOST_PYTHON:+--python "$$HOST_PYTHON"}

# This uses .venv if there is one, and otherwise the host's own Python and packages.
gpu-check:
	@test -d $(KIT)/engine || $(MAKE) gpu-kit
	PYTHONPATH=benchmarks:$$PYTHONPATH $(PYTHON) -m gpu_check --kit $(KIT) --output $(RESULTS) $(FLAGS)

# Lists the recipes as JSON, for a workflow's matrix.
recipes:
	@$(PYTHON) .ci/prebuilt.py

prebuilt: .venv/.built
	$(BIN)/python .ci/prebuilt.py "recipes/$$RECIPE.yaml" dist

nightly: .venv/.built
	$(BIN)/python .ci/nightly.py "recipes/$$RECIPE.yaml" build/baselines

format: .venv/.built
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_SOURCES)

.venv/.tools:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -U scikit-build-core nanobind cmake ninja uv
	touch $@

# torch comes through pip, whose settings may name a CPU build. uv is minutes faster for the rest.
.venv/.dependencies: .venv/.tools pyproject.toml constraints.txt
	$(BIN)/pip install -q --no-compile --no-deps -c constraints.txt torch
	$(BIN)/uv pip install -q -p .venv -c constraints.txt -r pyproject.toml --extra dev
	touch $@

.venv/.clients: .venv/.dependencies
	$(BIN)/uv pip install -q -p .venv -c constraints.txt -r pyproject.toml --extra clients
	touch $@

# The install is editable and keeps its build folder, so a C++ change recompiles only what it touches.
.venv/.built: .venv/.dependencies CMakeLists.txt $(CXX_SOURCES)
	$(BIN)/pip install -q --no-deps --no-build-isolation -e . \
		--config-settings=build-dir=build/dev \
		--config-settings=cmake.define.MBUILD_DEVELOPMENT=ON
	touch $@
