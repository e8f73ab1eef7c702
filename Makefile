# Each target sets up its environment first, if it has to.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
PYTEST := $(BIN)/python -m pytest
# The simulator needs PyTorch's CUDA build. By default that is the oldest which we support.
SIM_VENV ?= .venv-sim
SIM_TORCH ?= torch==2.11.0
SIM_PYTEST := SIMULATOR_GPUS=2 tests/simulator/run $(SIM_VENV)/bin/python -m pytest
# How many processes the tests run in.
JOBS ?= 2
# GPU tests time nothing, so they can share the card. Half the cores are left for compiling.
GPU_JOBS ?= $(shell cores=$$(nproc); echo $$((cores > 16 ? 8 : (cores + 1) / 2)))

# pip's arguments for PyTorch. A GPU's build brings the Triton that it was made for.
ifneq ($(shell nvidia-smi -L 2>/dev/null | grep ^GPU),)
TORCH ?= 'torch>=2.11'
else ifneq ($(wildcard /dev/kfd),)
TORCH ?= 'torch>=2.11' --index-url https://download.pytorch.org/whl/rocm7.2
else
TORCH ?= torch==2.13.0
endif

# CI's part: the self-test, every template, the tuner and replay.
SIM_QUICK := tests/simulator tests/api tests/runtime tests/tuning/test_on_gpu.py \
	$(patsubst %,tests/gpu/test_%.py,slice templates specialised tuning replay hazards fuzz)

.PHONY: test test-slow test-gpu test-sim test-sim-quick lint demo environments

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(PYTEST) -n $(JOBS) --dist worksteal

test-slow: $(INSTALLED)
	OMP_NUM_THREADS=1 $(PYTEST) -n $(JOBS) --dist worksteal -m slow

test-gpu: $(INSTALLED)
	OMP_NUM_THREADS=1 $(PYTEST) -n $(GPU_JOBS) --dist worksteal -m gpu

test-sim: $(SIM_VENV)/installed
	OMP_NUM_THREADS=1 $(SIM_PYTEST) -n $(JOBS) --dist worksteal -m gpu

# The tests of private names run here whole, so that they meet the oldest PyTorch and Triton.
test-sim-quick: $(SIM_VENV)/installed
	OMP_NUM_THREADS=1 $(SIM_PYTEST) -n $(JOBS) --dist worksteal -m gpu $(SIM_QUICK)
	OMP_NUM_THREADS=1 $(SIM_PYTEST) tests/compat

lint: $(INSTALLED)
	$(BIN)/clang-format --dry-run --Werror tests/simulator/*/*.h tests/simulator/*/*.cpp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

environments: $(INSTALLED) $(SIM_VENV)/installed

$(SIM_VENV)/installed: override TORCH = $(SIM_TORCH)
$(INSTALLED) $(SIM_VENV)/installed: pyproject.toml
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(TORCH)
	$(@D)/bin/pip install --quiet --editable '.[dev]'
	touch $@
