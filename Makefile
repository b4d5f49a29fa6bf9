# `make run ARGS="--precision fp16"` passes options on to pytest. ARGS=-v prints every table.
PYTHON ?= python3
ARGS ?=
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
# Modules are compiled when they are first imported, and kept for the hundreds of processes that follow.
export PYTHONDONTWRITEBYTECODE :=

# NVIDIA lists TensorRT-RTX only for RTX GPUs. Any other gets TensorRT, or TensorRT-RTX if that does not install.
# With no GPU, TensorRT-RTX only builds. EXTRAS=mpi,tensorrt or EXTRAS=mpi,rtx makes the choice yourself.
GPU := $(shell nvidia-smi --query-gpu=name,compute_cap --format=csv,noheader 2>/dev/null | grep -m1 ', [0-9]')
EXTRAS ?= mpi,$(if $(GPU),$(if $(findstring RTX,$(GPU)),rtx,tensorrt),builder)
MAY_FALL_BACK := $(and $(filter file,$(origin EXTRAS)),$(findstring tensorrt,$(EXTRAS)))
# TensorRT-RTX 1.7 loads no plan on Hopper.
INSTALL = $(BIN)/pip install --quiet --no-compile -e ".[$(1)]" $(if $(and $(filter 9.0,$(GPU)),$(findstring rtx,$(1))),tensorrt-rtx==1.6.1.120)

.PHONY: run test test-lowest lint

run: .venv/installed-$(EXTRAS)
	@$(BIN)/pytest $(if $(filter -v% --verbose,$(ARGS)),,--quiet) $(ARGS)

# Many tests wait for other processes, so there are more workers than a small machine has cores.
test: lint
	$(BIN)/pytest tests --benchmark-disable --numprocesses 4 --dist worksteal $(ARGS)
	$(BIN)/pytest suites --benchmark-disable $(ARGS)

# Collects every suite, and runs a few tests, with the lowest version of each dependency that pyproject.toml allows.
LOWEST := $(CURDIR)/.venv/lowest
test-lowest: export PATH := $(LOWEST)/bin:$(PATH)
test-lowest: .venv/installed-$(EXTRAS),dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct -e ".[mpi]"
	$(BIN)/uv pip install --quiet --python $(LOWEST) hypothesis
	$(LOWEST)/bin/pytest --quiet --backend=cpu --precision=bf16 --ranks=1,2 --benchmark-max-time=0.01 -k swiglu --report-dir=$(LOWEST)/reports
	$(LOWEST)/bin/pytest --quiet tests/test_input_files.py tests/test_summary.py tests/test_gate.py::test_the_gate

lint: .venv/installed-$(EXTRAS),dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed-%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(call INSTALL,$*) $(if $(MAY_FALL_BACK),|| { echo "TensorRT did not install: taking TensorRT-RTX."; $(call INSTALL,$(subst tensorrt,rtx,$*)); })
	@$(BIN)/python -c "from trtconform.backends import machine; print('Installed', machine.tensorrt_module() or 'no TensorRT', machine.tensorrt_version() or '')"
	touch $@
