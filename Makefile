# Each target sets up .venv first, if that is missing or out of date. ARGS goes to the target's command.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
PYTEST := $(BIN)/pytest --numprocesses=2 --dist=worksteal

# Without bytecode, each process of a test would compile its imports anew.
unexport PYTHONDONTWRITEBYTECODE
# Beside DeepSpeed's built ops. Inductor's default lies in /tmp.
export TORCHINDUCTOR_CACHE_DIR ?= $(HOME)/.cache/torchinductor

.PHONY: run test test-more test-slow test-cuda test-all lint bench gpu-kit

run: $(READY)
	$(BIN)/dszero train $(ARGS)

test: $(READY)
	$(PYTEST) --cases=quick $(ARGS)

test-more: $(READY)
	$(PYTEST) --cases=more $(ARGS)

test-slow: $(READY)
	$(PYTEST) -m slow $(ARGS)

test-cuda: $(READY)
	$(PYTEST) --simulate-cuda --cases=quick -m 'ranks and not compiles and not real_device' $(ARGS)

test-all: $(READY)
	$(PYTEST) $(ARGS)
	$(MAKE) test-cuda

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m tests.benchmarks $(ARGS)

gpu-kit: $(READY)
	$(BIN)/python -m tests.kit $(ARGS)

# torch goes first, because DeepSpeed's build looks for it.
$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $$(grep '^torch==' constraints.txt)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
