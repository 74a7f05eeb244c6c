# The version in .python-version where it is installed: the tests need h5py, which has no wheel for 3.15.
PREFERRED := python$(shell cat .python-version)
PYTHON ?= $(shell $(PREFERRED) -c '' 2>/dev/null && echo $(PREFERRED) || (cd / && python3 -c 'import sys; print(sys.executable)'))
BIN := .venv/bin
EXAMPLE := plugins/example
# The tests start hundreds of processes, which share compiled bytecode.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 4 --dist worksteal

.PHONY: demo test test-slow lint bench clean

demo: .venv/has-runtime
	$(BIN)/streamdet demo

test: .venv/has-test
	$(PYTEST) -m "not slow"

test-slow: .venv/has-test
	$(PYTEST) -m slow

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-bench
	$(BIN)/python tools/benchmarks/run.py

clean:
	rm -rf .venv build dist

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-runtime: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/has-test: WITH := [test]
.venv/has-%: pyproject.toml $(EXAMPLE)/pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]" --editable "$(EXAMPLE)$(WITH)"
	touch $@
