# Each target sets up its own environment. TORCH picks the release: make test TORCH=2.11.0
TORCH ?= 2.13.0
PYTHON ?= python3
VENV ?= .venv-$(TORCH)
BIN := $(VENV)/bin
ARGS ?=

.PHONY: demo test bench sweep

demo: $(VENV)/.has-transformers
	$(BIN)/python examples/demo.py $(ARGS)

test: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict lora_fx
	$(BIN)/pytest -n 2 --dist loadgroup $(ARGS)

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

sweep: $(VENV)/.has-dev
	$(BIN)/python -m sweep $(ARGS)

# torch goes in first and stays pinned, so that no other package pulls a different build.
$(VENV)/.has-%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@echo "Installing torch $(TORCH) and the '$*' extra in $(VENV); the first time takes minutes."
	$(BIN)/pip install --quiet torch==$(TORCH)
	$(BIN)/pip install --quiet torch==$(TORCH) --editable ".[$*]"
	touch $@
