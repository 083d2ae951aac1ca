PYTHON ?= $(shell for name in python3.12 python3.11 python3 python; do \
	$$name -c 'import sys; sys.exit(sys.version_info[:2] not in [(3, 11), (3, 12)])' 2>/dev/null && echo $$name && break; done)
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-warn-conflicts
NO_INDEX := { echo "The install failed. It needs a Python package index, and about 7 GB of disk." >&2; exit 1; }

.PHONY: demo install test lint

demo: install
	$(BIN)/adaptlabel demo

install: .venv/installed

test: .venv/installed-for-tests
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(TESTS)

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: requirements.txt requirements-lean.txt pyproject.toml
	@test -n "$(PYTHON)" || { echo "adaptlabel needs Python 3.11 or 3.12. Name one: make PYTHON=/path/to/python" >&2; exit 1; }
	@test -x $(BIN)/pip || $(PYTHON) -m venv .venv || { echo "Python's venv module is missing (Debian: python3-venv)." >&2; exit 1; }
	@echo "Installing into .venv. This takes a few minutes, once."
	@grep -v '^monailabel' requirements.txt > .venv/requirements.txt
	@$(PIP) -r .venv/requirements.txt -r requirements-lean.txt || $(NO_INDEX)
	@$(PIP) --no-deps -c requirements.txt monailabel -e . || $(NO_INDEX)
	@touch $@

.venv/installed-for-tests: .venv/installed requirements-test.txt
	@echo "Installing the test tools."
	@$(PIP) -c requirements.txt -r requirements-test.txt || $(NO_INDEX)
	@touch $@
