PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint requirements-lock.txt

.PHONY: demo test test-fast lint lock

demo: .venv/.product
	$(BIN)/hitfinder demo --frames 2000

test: .venv/.tools
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-fast: .venv/.tools
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"

lint: .venv/.tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pins what is installed now. A build's local suffix, as in 2.13.0+cpu, is left to the machine.
lock:
	$(BIN)/pip freeze --exclude-editable | sed 's/+.*//' > requirements-lock.txt

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.product: pyproject.toml requirements-lock.txt | $(BIN)/pip
	$(PIP) torch==2.13.0
	$(PIP) --editable .
	touch $@

.venv/.tools: .venv/.product
	$(PIP) --editable '.[dev]'
	touch $@
