# Each target sets up .venv first, if that is missing or out of date. ARGS goes to the target's command.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
WORKERS := --numprocesses=2 --dist=worksteal
PYTEST := $(BIN)/pytest $(WORKERS)
OLDEST_LIGHTNING := lightning==2.4.0 pytorch-lightning==2.4.0
OLDEST_TORCH := torch==2.6.0
# Lightning 2.4 has no WeightAveraging, and torch deprecates some of what it calls.
SHORT_SUITE := --cases=quick -k 'not weight_averaging and not pipeline' \
	-W ignore::FutureWarning -W ignore::DeprecationWarning -W ignore:TypedStorage \
	tests/fabric tests/checkpoint/test_resume.py tests/launch/test_signals.py \
	$(addprefix tests/trainer/test_,gather_on_use.py parity.py precision.py pytorch_lightning.py)
MESH_TESTS := tests/parallel/test_meshes.py tests/parallel/test_hybrid.py tests/pipeline/test_interleaved.py

# Without bytecode, each process of a test would compile its imports anew.
unexport PYTHONDONTWRITEBYTECODE
# Beside DeepSpeed's built ops. Inductor's default lies in /tmp.
export TORCHINDUCTOR_CACHE_DIR ?= $(HOME)/.cache/torchinductor

.PHONY: run test test-more test-slow test-cuda test-cuda-meshes test-oldest test-oldest-torch test-projects test-all lint bench gpu-kit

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

test-cuda-meshes: $(READY)
	$(PYTEST) --simulate-cuda -m 'ranks and not compiles and not real_device and not slow' $(MESH_TESTS) $(ARGS)

test-oldest: $(VENV)/oldest
	PYTHONPATH=$(abspath $<) $(PYTEST) $(SHORT_SUITE) $(ARGS)

test-oldest-torch: .venv-oldest/.installed
	.venv-oldest/bin/pytest $(WORKERS) $(SHORT_SUITE) $(ARGS)

# The projects' own warnings are not ours to mend. Each file goes to one worker, which trains its oracles once.
test-projects: .venv-projects/.installed
	.venv-projects/bin/pytest --numprocesses=2 --dist=loadfile -W ignore tests/projects $(ARGS)

test-all: $(READY)
	$(PYTEST) $(ARGS)
	$(MAKE) test-cuda test-cuda-meshes test-oldest test-oldest-torch test-projects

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

$(VENV)/oldest: $(READY)
	$(BIN)/pip install --quiet --upgrade --no-deps --target $@ $(OLDEST_LIGHTNING)
	touch $@

.venv-oldest/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(OLDEST_TORCH)
	$(@D)/bin/pip install --quiet $(OLDEST_TORCH) $(OLDEST_LIGHTNING) hypothesis pytest-timeout pytest-xdist --editable '.[hf]'
	touch $@

.venv-projects/.installed: pyproject.toml tests/projects/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $$(grep '^torch==' tests/projects/requirements.txt)
	$(@D)/bin/pip install --quiet --requirement tests/projects/requirements.txt --editable .
	touch $@
