PYTHON ?= python3
TORCH ?= torch==2.13.0
# The release that belongs to TORCH.
TORCHVISION ?= torchvision==0.28.0
VENV ?= .venv
BIN := $(VENV)/bin
# The tests start many processes, and each would compile all that it imports again.
unexport PYTHONDONTWRITEBYTECODE
# Other libraries' objects, the examples from start to end, an MLflow server with a browser, and more than two ranks.
SLOW := tests/ecosystem tests/examples tests/sinks/test_server.py tests/distributed/test_more_ranks.py

.PHONY: demo test test-ecosystem lint bench

demo: $(VENV)/.core
	$(BIN)/python examples/language_model.py $(ARGS)

test: $(VENV)/.test
	$(BIN)/pytest -n 2 --dist loadfile $(addprefix --ignore=,$(SLOW)) $(ARGS)

test-ecosystem: $(VENV)/.ecosystem
	$(BIN)/pytest -n 2 --dist loadfile $(SLOW) $(ARGS)

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.test $(VENV)/.bench
	$(BIN)/python -m tests.benchmarks $(ARGS)

# torch comes first, or the range in pyproject.toml would take an untested release.
$(VENV)/.core: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[system]"
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.bench: $(VENV)/.%: $(VENV)/.core
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@

# tests/ecosystem/vision.py says why torchvision is kept apart.
$(VENV)/.ecosystem: $(VENV)/.test
	$(BIN)/pip install --quiet --editable ".[ecosystem]"
	$(BIN)/pip install --quiet --no-deps timm
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/vision "$(TORCHVISION)"
	touch $@
