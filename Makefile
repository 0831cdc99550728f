PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Tests wait on servers and subprocesses, so one worker more than the core count keeps every core busy.
PYTEST = $(BIN)/pytest -n $$(($$(getconf _NPROCESSORS_ONLN) + 1)) --dist worksteal

.PHONY: demo release-demo install compile test test-fast lint bench lock

demo: $(VENV)/installed
	@$(BIN)/python examples/demo/demo.py

release-demo: $(VENV)/installed
	@$(BIN)/python examples/release/release.py

install: $(VENV)/installed

# Where bytecode caching is off, each process that a test starts would otherwise compile the source again.
compile: $(VENV)/installed
	$(BIN)/python -m compileall -q src

test: compile
	$(PYTEST)

test-fast: compile
	$(PYTEST) -m "not postgresql" tests/unit tests/integration

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed
	$(BIN)/python benchmarks/harness_time.py
	$(BIN)/python benchmarks/command_time.py
	$(BIN)/python benchmarks/command_memory.py
	$(BIN)/python benchmarks/gateway/run.py
	$(BIN)/python benchmarks/gateway/interfaces.py
	$(BIN)/python benchmarks/gateway/postgresql_rate.py
	$(BIN)/python benchmarks/gateway/storage_size.py
	$(BIN)/python benchmarks/gateway/text_search_time.py
	$(BIN)/python benchmarks/loader_time.py
	$(BIN)/python benchmarks/assertion_time.py
	$(BIN)/python benchmarks/translation_time.py
	$(BIN)/python benchmarks/ledger_time.py
	$(BIN)/python benchmarks/migration_time.py
	$(BIN)/python benchmarks/gate_power.py

lock: $(VENV)/installed
	$(BIN)/uv pip compile --quiet --universal --upgrade --python-version 3.14 --no-header --no-annotate \
		--extra gateway --extra postgres --extra sdk --group dev pyproject.toml --output-file requirements.txt

$(VENV)/installed: pyproject.toml requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14) and "Python 3.14 or later is needed: make PYTHON=python3.14")'
	$(PYTHON) -m venv --clear $(VENV)
	$(BIN)/python -m pip install --quiet --constraint requirements.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --requirement requirements.txt --editable .
	@touch $@
