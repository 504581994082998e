PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet

# As typed: make would otherwise read a `$` in it as a variable.
override PROMPT := $(value PROMPT)
export PROMPT

# Or each of the tests' thousand processes would compile its modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo demo-vllm demo-down test test-processes test-cluster lint quick gpu bench soak fuzz images package generate

help:  ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 16

demo: .venv/base  ## Run the chat example on a throwaway cluster; takes PROMPT="..."
	@$(BIN)/python -m dev.demo

demo-vllm: .venv/base  ## The same with real vLLM, on this machine's CPU
	@$(BIN)/python -m dev.demo vllm

demo-down: .venv/base  ## Remove that cluster
	@$(BIN)/python -m dev.demo down

.NOTPARALLEL:
test: lint test-processes test-cluster  ## Run every check and test that this machine can

test-processes: .venv/dev  ## Run the unit and process tests
	$(BIN)/pytest --numprocesses=2 --dist=loadgroup tests/unit tests/process

test-cluster: .venv/dev  ## Run the cluster tests
	$(BIN)/pytest --numprocesses=2 --dist=loadgroup tests/cluster

lint: .venv/dev  ## Run ruff, mypy and the import layering
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

quick: .venv/dev  ## Run the unit tests, with one seed each
	$(BIN)/pytest tests/unit --seeds=1

gpu:  ## Run the CUDA tests and benchmark with PYTHON's packages; needs no network
	@PYTHONPATH=agent:operator:$$PYTHONPATH $(PYTHON) -m dev.gpu

bench: .venv/dev  ## Time Stagewire beside its peers; takes ARGS="--help"
	@$(PIP) --editable '.[bench]'
	$(BIN)/python -m bench $(ARGS)

soak: .venv/dev  ## Move payloads, and then requests, under faults; takes ARGS="--help"
	$(BIN)/python -m bench.soak $(ARGS)

fuzz: .venv/dev  ## Fuzz every parser for five minutes; takes ARGS="--help"
	@$(PIP) --editable '.[fuzz]'
	$(BIN)/python -m dev.fuzz $(ARGS)

images: .venv/base  ## Write dist/stagewire.tar, an archive of localhost/stagewire:dev
	@$(BIN)/python -m dev.images

package: .venv/base  ## Write a release's wheel and chart to dist/release; takes REPOSITORY=...
	@$(BIN)/python -m dev.package "$$REPOSITORY" "$$TAG"

generate: .venv/base  ## Rewrite the CRDs and the field reference from the spec's types
	$(BIN)/python -m dev.generate

.venv/base: pyproject.toml
	@echo "==> Installing Stagewire into .venv"
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Stagewire needs Python 3.11 or newer; set PYTHON")'
	@test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@$(PIP) --editable .
	@touch $@

.venv/dev: .venv/base examples/requirements.txt
	@echo "==> Installing torch, transformers and the test tools into .venv"
	@$(BIN)/python examples/install_torch.py
	@$(PIP) --requirement examples/requirements.txt
	@$(PIP) --editable '.[operator,vllm,dev]'
	@touch $@
