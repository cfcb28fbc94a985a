PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
CXX_SOURCES := $(shell find plugins runtime tests -name '*.h' -o -name '*.cpp')

.PHONY: demo test lint format gpu-check recipes prebuilt nightly

demo: .venv/.built
	$(BIN)/mbuild compile HuggingFaceTB/SmolLM2-135M-Instruct -o engines/demo
	$(BIN)/mbuild run engines/demo "Why is the sky blue?" --max-tokens 120

test: .venv/.built
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

lint: .venv/.built
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)
	$(BIN)/lint-imports

gpu-check: .venv/.built
	$(BIN)/python benchmarks/gpu_check.py --output build/gpu-check.json

# As JSON, for a workflow's matrix.
recipes:
	@$(PYTHON) .ci/prebuilt.py

prebuilt: .venv/.built
	$(BIN)/python .ci/prebuilt.py "recipes/$$RECIPE.yaml" dist

nightly: .venv/.built
	$(BIN)/mbuild bench "recipes/$$RECIPE.yaml" $${BASELINE:+--baseline "$$BASELINE"}

format: .venv/.built
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_SOURCES)

.venv/.tools:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -U scikit-build-core nanobind cmake ninja setuptools wheel
	touch $@

# Editable, with a lasting build folder: a change to the C++ recompiles only what it touches.
.venv/.built: .venv/.tools pyproject.toml constraints.txt CMakeLists.txt $(CXX_SOURCES)
	$(BIN)/pip install -q -c constraints.txt --no-build-isolation -e '.[dev]' \
		--config-settings=build-dir=build/dev \
		--config-settings=cmake.define.MBUILD_DEVELOPMENT=ON
	touch $@
