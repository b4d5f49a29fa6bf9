# `make run ARGS="--precision fp16"` passes options on to pytest. ARGS=-v prints every table.
PYTHON ?= python3
ARGS ?=
SYSTEM_PYTHON := /usr/bin/python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
# Modules are compiled when they are first imported, and kept for the hundreds of processes that follow.
export PYTHONDONTWRITEBYTECODE :=

# NVIDIA lists TensorRT-RTX only for RTX GPUs. Any other gets TensorRT, or TensorRT-RTX if that does not install.
# With no GPU, TensorRT-RTX only builds. EXTRAS=mpi,tensorrt or EXTRAS=mpi,rtx makes the choice yourself.
GPU := $(or $(shell nvidia-smi --query-gpu=name,compute_cap --format=csv,noheader 2>/dev/null | grep -m1 ', [0-9]'),$(wildcard /etc/nv_tegra_release))
# A TensorRT that is installed already, as in NVIDIA's containers and on a Jetson, is the one to test, and none is added.
FOLDER_OF_TENSORRT = $(shell $(1) -c "import pathlib, tensorrt; print(pathlib.Path(tensorrt.__file__).parents[1])" 2>/dev/null)
OWN_TENSORRT := $(if $(GPU),$(call FOLDER_OF_TENSORRT,$(PYTHON)))
# JetPack's bindings are for a Python that is too old for trtconform. That Python then builds and runs the engines.
TENSORRT_PYTHON ?= $(if $(OWN_TENSORRT),,$(if $(and $(GPU),$(call FOLDER_OF_TENSORRT,$(SYSTEM_PYTHON))),$(SYSTEM_PYTHON)))
ifneq ($(TENSORRT_PYTHON),)
export TRTCONFORM_TENSORRT_PYTHON := $(TENSORRT_PYTHON)
EXTRAS ?= mpi
endif
EXTRAS ?= mpi,$(if $(OWN_TENSORRT),gpu,$(if $(GPU),$(if $(findstring RTX,$(GPU)),rtx,tensorrt),builder))
MAY_FALL_BACK := $(and $(filter file,$(origin EXTRAS)),$(findstring tensorrt,$(EXTRAS)))
# TensorRT-RTX 1.7 loads no plan on Hopper.
INSTALL = $(BIN)/pip install --quiet --no-compile -e ".[$(1)]" $(if $(and $(filter 9.0,$(GPU)),$(findstring rtx,$(1))),tensorrt-rtx==1.6.1.120)

.PHONY: run test test-harness test-suites test-lowest lint compile

run: .venv/installed-$(EXTRAS)
	@$(BIN)/pytest $(if $(filter -v% --verbose,$(ARGS)),,--quiet) $(ARGS)

# The harness's tests and the suites run side by side. They share a cache that starts empty, so plans are really built.
SCRATCH := $(CURDIR)/.venv/scratch
# `make test ALL=1`, as in CI, adds the installs, the sweeps of operators and patterns, and the suites in fp32 and fp16.
PARTS := test-harness test-suites $(if $(ALL),test-lowest)
SWEEPS := tests/test_findings.py tests/test_operators.py suites/operators suites/patterns
LEFT_OUT := $(if $(ALL),,$(addprefix --ignore=,tests/test_packaging.py $(SWEEPS)))
test: export TRTCONFORM_CACHE := $(SCRATCH)/cache
test: .venv/installed-$(EXTRAS),dev
	@rm -rf $(SCRATCH) && mkdir $(SCRATCH) && touch $(SCRATCH)/suites.log
	@$(MAKE) --no-print-directory --jobs --keep-going $(PARTS); code=$$?; cat $(SCRATCH)/suites.log; exit $$code

# Many tests wait for other processes, so there are more workers than a small machine has cores.
test-harness: lint compile
	$(BIN)/pytest tests $(LEFT_OUT) --benchmark-disable --numprocesses 3 --dist worksteal --report-dir=$(SCRATCH)/reports $(ARGS)

# Neither waiting ranks nor spinning threads take the cores from the other tests.
test-suites: export MPIR_CVAR_ENABLE_HEAVY_YIELD := 1
test-suites: export OMP_NUM_THREADS := 1
test-suites: lint compile
	$(BIN)/pytest suites $(LEFT_OUT) $(if $(ALL),,--precision=bf16) --benchmark-disable $(ARGS) >$(SCRATCH)/suites.log 2>&1
	$(BIN)/pytest suites/quantized --quiet --precision=fp8,int8,int4 --benchmark-disable --report-dir=$(SCRATCH)/quantized >>$(SCRATCH)/suites.log 2>&1

# One process compiles the largest packages, or each worker would.
compile: .venv/installed-$(EXTRAS),dev
	$(BIN)/python -c "import hypothesis, onnx.reference.ops, pytest, torch, trtconform.cli.check"

# Collects every suite, and runs a few tests, with the lowest version of each dependency that pyproject.toml allows.
LOWEST := $(CURDIR)/.venv/lowest
test-lowest: export PATH := $(LOWEST)/bin:$(PATH)
test-lowest: .venv/installed-$(EXTRAS),dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct -e ".[mpi]"
	$(BIN)/uv pip install --quiet --python $(LOWEST) hypothesis
	$(LOWEST)/bin/pytest --quiet --backend=cpu --precision=bf16 --ranks=1,2 --benchmark-max-time=0.01 -k swiglu --report-dir=$(LOWEST)/reports
	$(LOWEST)/bin/pytest --quiet --report-dir=$(LOWEST)/reports tests/test_input_files.py tests/test_summary.py tests/test_gate.py::test_the_gate \
		tests/test_oracle_attributes.py::test_the_rounded_run_is_right_where_onnx_runtime_is_not

lint: .venv/installed-$(EXTRAS),dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers auto
	$(BIN)/lint-imports

.venv/installed-%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(if $(findstring gpu,$*),echo "$(OWN_TENSORRT)" >"$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/installed-tensorrt.pth")
	$(call INSTALL,$*) $(if $(MAY_FALL_BACK),|| { echo "TensorRT did not install: taking TensorRT-RTX."; $(call INSTALL,$(subst tensorrt,rtx,$*)); })
	@$(BIN)/python -c "from trtconform.backends import sessions; print('Installed, with', sessions.release() or 'no TensorRT')"
	touch $@
