# `make run ARGS="--precision fp16"` passes options on to pytest. ARGS=-v prints every table.
PYTHON ?= python3
ARGS ?=
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

# With a GPU, TensorRT-RTX runs the engines (EXTRAS=mpi,tensorrt chooses TensorRT); with none it only builds them.
CAPABILITY := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -m1 '^[0-9]')
EXTRAS ?= mpi,$(if $(CAPABILITY),rtx,builder)
# TensorRT-RTX 1.7 loads no plan on Hopper.
PINS := $(if $(and $(filter 9.0,$(CAPABILITY)),$(findstring rtx,$(EXTRAS))),tensorrt-rtx==1.6.1.120)

.PHONY: run test lint

run: .venv/installed-$(EXTRAS)
	@$(BIN)/pytest $(if $(filter -v% --verbose,$(ARGS)),,--quiet) $(ARGS)

test: lint
	$(BIN)/pytest tests --benchmark-disable --numprocesses 2 --dist worksteal $(ARGS)
	$(BIN)/pytest suites --benchmark-disable $(ARGS)

lint: .venv/installed-$(EXTRAS),dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed-%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e ".[$*]" $(PINS)
	touch $@
