# Every target but `gpu` sets up .venv first.
PYTHON ?= python3
# The version that CI tests. `make test TORCH=torch` takes the newest.
TORCH ?= torch==2.13.0
BIN := .venv/bin
# pip compiles no bytecode here, so with this set every process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE
# Runs a command, and shows what it printed only if it fails.
quietly = @output=$$($(1) 2>&1) || { echo "$$output"; exit 1; }
PIP := $(BIN)/pip install --no-compile

.PHONY: demo test lint docs bench gpu release sanitize wheel wheels build build-cpu hosts clean

# On a GPU the demo runs on Triton, so it never needs the CUDA module, which is slow to compile.
demo:
	@$(MAKE) --no-print-directory --jobs=2 .venv/installed-plain build-cpu
	@$(BIN)/dpr demo

test:
	$(MAKE) --no-print-directory --jobs=3 build hosts lint
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The site goes to build/site. Any warning, such as a broken link, fails.
docs: .venv/docs-tools
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . build/site
	cp build/site/README.html build/site/index.html

bench: .venv/installed build
	$(BIN)/pytest benchmarks --benchmark-only --benchmark-columns=median,iqr,rounds

# The sdist, and from it a manylinux wheel for this machine's Python and C library. It shares torch's OpenMP.
DIST ?= dist
wheel: .venv/release-tools
	$(call quietly,MAKEFLAGS= $(BIN)/python -m build --outdir build/dist)
	PATH="$(CURDIR)/$(BIN):$$PATH" auditwheel repair --exclude libgomp.so.1 --wheel-dir $(DIST) build/dist/*.whl
	mv build/dist/*.tar.gz $(DIST)
	rm -r build/dist

# The wheels to publish, for every supported Python. On Linux this needs Docker.
wheels: .venv/release-tools
	$(BIN)/cibuildwheel --output-dir $(DIST)

release: .venv/installed
	TORCH='$(TORCH)' MAKEFLAGS= $(BIN)/pytest -v tests/release/test_packages.py

sanitize: .venv/installed build
	$(BIN)/pytest -v --huge tests/release/test_sanitizers.py tests/test_leaks.py

# Installs nothing, so it needs no network.
gpu:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.kernels.gpu

# ninja would try to join make's job server, whose pipe does not reach it.
build: .venv/build-tools
	@echo "Compiling the kernels"
	$(call quietly,MAKEFLAGS= $(BIN)/python -m csrc.build)

build-cpu: .venv/build-tools
	@echo "Compiling the CPU kernels"
	$(call quietly,MAKEFLAGS= DPR_BUILD_CUDA=0 $(BIN)/python -m csrc.build)

hosts: .venv/hosts/installed

$(BIN)/pip:
	@$(PYTHON) -m venv .venv

# These come first, so that the kernels can compile while torch installs.
.venv/build-tools: | $(BIN)/pip
	$(call quietly,$(PIP) ninja pybind11)
	@touch $@

# The site imports none of the code, so this installs the `docs` extra without the package and torch.
DOCS_EXTRA := import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["docs"])
.venv/docs-tools: pyproject.toml | $(BIN)/pip
	$(call quietly,$(PIP) $$($(BIN)/python -c '$(DOCS_EXTRA)'))
	@touch $@

.venv/release-tools: | $(BIN)/pip
	$(call quietly,$(PIP) build cibuildwheel 'auditwheel; sys_platform=="linux"' 'patchelf; sys_platform=="linux"')
	@touch $@

# With no compiler named, pip leaves the native modules to `build`, which compiles only what changed.
.venv/installed: EXTRAS := [test]
.venv/installed .venv/installed-plain: pyproject.toml | .venv/build-tools
	@echo "Installing torch and the other dependencies"
	$(call quietly,CXX=none $(PIP) '$(TORCH)' --editable '.$(EXTRAS)')
	@touch $@

# The libraries whose models the adapter is tested on. Kept apart, so they can install while torch does.
.venv/hosts/installed: tests/hosts/requirements.txt | $(BIN)/pip
	rm -rf $(@D)
	$(call quietly,$(PIP) --no-deps --target $(@D) --requirement $<)
	@touch $@

clean:
	rm -rf build dist dpr_kernels/*.so
