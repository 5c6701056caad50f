PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.15.0
BIN := $(VENV)/bin
READY := $(VENV)/.ready
LOCK := requirements-dev.lock

DEVICE ?= cuda

.PHONY: setup lock demo test test-all lint bench gpu-check docs

setup: $(READY)

$(READY): pyproject.toml $(LOCK)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --constraint $(LOCK) --editable '.[dev]'
	touch $@

# torch and its GPU libraries are left out, so that TORCH= can choose any build.
lock: $(READY)
	$(BIN)/pip install --quiet --upgrade --upgrade-strategy eager '$(TORCH)' --editable '.[dev]'
	{ echo '# Written by make lock. make setup installs these versions.'; \
	  $(BIN)/pip freeze --exclude-editable | grep -viE '^(torch|triton)==|^(nvidia|cuda)[-_]| @ '; } > $(LOCK)

# make demo GRAPH=german picks a real graph.
demo: $(READY)
	@$(BIN)/python examples/demo.py $(GRAPH)

# Idle OpenMP threads spin by default, which starves the other test process.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist worksteal

test: $(READY)
	$(PYTEST) -m 'not slow' $(ARGS)

test-all: test
	$(PYTEST) -m slow $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(READY)
	@$(BIN)/python -m benchmarks.speed $(ARGS)

# It installs nothing, and uses the torch of $(PYTHON). DEVICE=cpu tries a part on a stand-in.
GPU_TESTS_cuda := -k 'cuda or triton or nccl'
GPU_TESTS_cpu := --simulate-gpu -k cuda tests/pipeline/test_devices.py
gpu-check:
	$(PYTHON) -c 'import torch; torch.zeros(1, device="$(DEVICE)")'
	$(PYTHON) -m pytest --quiet --skip-missing $(GPU_TESTS_$(DEVICE)); tested=$$?; \
	$(PYTHON) -m benchmarks.gpu --device $(DEVICE) $(ARGS) && exit $$tested

docs: $(READY)
	$(BIN)/python -m docs.build_api
