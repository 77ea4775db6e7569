# Every target but `gpu` sets up .venv first.
PYTHON ?= python3
# The version that the docs' figures come from. `make test TORCH=torch` takes the newest.
TORCH ?= torch==2.13.0
BIN := .venv/bin
# pip compiles no bytecode here, so with this set every process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench gpu release sanitize build hosts clean

demo: build
	$(BIN)/dpr demo

test:
	$(MAKE) --no-print-directory --jobs=3 hosts lint build
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: build
	$(BIN)/pytest benchmarks --benchmark-only --benchmark-columns=median,iqr,rounds

release: .venv/installed
	TORCH='$(TORCH)' MAKEFLAGS= $(BIN)/pytest -v tests/release/test_packages.py

sanitize: build
	$(BIN)/pytest -v --huge tests/release/test_sanitizers.py tests/test_leaks.py

# Installs nothing, so it needs no network.
gpu:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu

# ninja would try to join make's job server, whose pipe does not reach it.
build: .venv/installed
	MAKEFLAGS= $(BIN)/python -m csrc.build

hosts: .venv/hosts/installed

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# With no compiler named, pip leaves the native modules to `build`, which compiles only what changed.
.venv/installed: pyproject.toml | $(BIN)/pip
	CXX=none $(BIN)/pip install --quiet --no-compile '$(TORCH)' --editable '.[test]'
	touch $@

# The libraries whose models the adapter is tested on. Kept apart, so they can install while torch does.
.venv/hosts/installed: tests/hosts/requirements.txt | $(BIN)/pip
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-compile --no-deps --target $(@D) --requirement $<
	touch $@

clean:
	rm -rf build dist dpr_kernels/*.so
