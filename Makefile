PYTHON ?= python3
TORCH ?= torch==2.13.0
# The release that belongs to TORCH.
TORCHVISION ?= torchvision==0.28.0
VENV ?= .venv
BIN := $(VENV)/bin
# The tests start many processes, and each would compile all that it imports again.
unexport PYTHONDONTWRITEBYTECODE
# Other libraries' objects, the examples from start to end, an MLflow server with a browser, and more than two ranks.
SLOW := tests/ecosystem tests/examples tests/sinks/test_server.py tests/distributed/test_more_ranks.py \
	tests/distributed/test_clusters.py
# `make gpu` installs nothing, since its machine may have no network. DEVICE=cpu rehearses it.
DEVICE ?= cuda
CARRIED := build/carried
GPU_PYTHON = PYTHONPATH="$(CURDIR):$(CURDIR)/$(CARRIED):$$PYTHONPATH" timeout --kill-after=10 $(1) \
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -u
GPU_TESTS = $(shell grep -rlE --include="test_*.py" "mark.gpu|on_each_device" tests)

.PHONY: demo test test-ecosystem lint docs bench gpu carried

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

docs: $(VENV)/.docs
	$(BIN)/mkdocs $(or $(ARGS),build) --strict

bench: $(VENV)/.test $(VENV)/.bench
	$(BIN)/python -m tests.benchmarks $(ARGS)

# The time limits add up to less than ten minutes. The rest runs also if a test fails or cannot be imported.
gpu:
	$(call GPU_PYTHON,30) -c "import torch; torch.zeros(1, device='$(DEVICE)')"
	$(call GPU_PYTHON,370) -m pytest -v --tb=short --continue-on-collection-errors \
		$(if $(filter cpu,$(DEVICE)),-k cpu,-m gpu) $(GPU_TESTS) $(ARGS); \
	tests=$$?; \
	$(call GPU_PYTHON,160) -m tests.benchmarks --print-only --device $(DEVICE) device_step save_stall inference_cost && exit $$tests

# Packages of pure Python for a GPU machine that has no network.
carried: PACKAGES ?= pytorch-ignite
carried:
	$(PYTHON) -m pip install --quiet --no-deps --no-compile --upgrade --target $(CARRIED) $(PACKAGES)

# torch comes first, or the range in pyproject.toml would take an untested release.
$(VENV)/.core: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[system]"
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.docs $(VENV)/.bench: $(VENV)/.%: $(VENV)/.core
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@

# tests/ecosystem/vision.py says why torchvision is kept apart.
$(VENV)/.ecosystem: $(VENV)/.test
	$(BIN)/pip install --quiet --editable ".[ecosystem]"
	$(BIN)/pip install --quiet --no-deps timm
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/vision "$(TORCHVISION)"
	touch $@
