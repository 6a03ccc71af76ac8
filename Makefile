PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PYTEST := -m pytest -n 2 --dist loadgroup
# Null CUDA stands in for libraries that only Linux has.
ON_NULL_CUDA := $(if $(filter Linux,$(shell uname)),$(BIN)/python -m tests.nullcuda,true) \
	$(PYTEST) tests/cuda

.PHONY: demo test test-all test-oldest test-hub docs lint benchmark gpu-report

demo: $(INSTALLED)
	@$(BIN)/python -m tests.fakegpu examples/digits.py

test: $(INSTALLED)
	EXAMPLES=20 $(BIN)/python -m pytest -q --noconftest -p tests.plan.without_tensorflow \
		tests/ir tests/plan tests/estimates
	$(BIN)/python $(PYTEST) @tests/quick.txt
	$(ON_NULL_CUDA) -m "not slow"

test-all: $(INSTALLED)
	$(BIN)/python $(PYTEST)
	@# In parts, since a process keeps all that XLA has compiled.
	$(ON_NULL_CUDA) -k "not (test_applications or test_examples)"
	$(ON_NULL_CUDA) -k "test_applications and CPU"
	$(ON_NULL_CUDA) -k "test_applications and not CPU"
	$(ON_NULL_CUDA) -k "test_examples"

docs: $(INSTALLED)
	$(BIN)/mkdocs build

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(INSTALLED)
	$(BIN)/python -m benchmarks

gpu-report: $(INSTALLED)
	@$(BIN)/python -m replicate check

# Each of these makes an environment of its own, under build/.
ON_OTHER_VERSIONS ?= tests/test_conformance.py tests/_compat tests/test_promises.py \
	tests/saving/test_resume.py tests/cluster/test_workers.py
OLDEST_PYTHON ?= >=3.10,<3.13

test-oldest: $(INSTALLED)
	$(BIN)/uv venv --quiet --allow-existing --python "$(OLDEST_PYTHON)" build/oldest
	$(BIN)/uv pip install --quiet --python build/oldest --editable ".[dev]" -c tests/oldest.txt
	build/oldest/bin/python $(PYTEST) -m "not slow" $(ON_OTHER_VERSIONS)

test-hub: $(INSTALLED)
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python build/hub
	$(BIN)/uv pip install --quiet --python build/hub --editable ".[dev,hub,orbax]" -c tests/hub.txt
	build/hub/bin/python $(PYTEST) -m "not slow" tests/hub/test_hub.py $(ON_OTHER_VERSIONS) \
		tests/steps/test_callbacks.py::test_orbax_checkpoint tests/test_docs.py

EXTRAS ?= dev$(if $(shell command -v nvidia-smi),$(COMMA)cuda)
COMMA := ,
$(INSTALLED): setup.cfg
	@echo "Installing into .venv, once."
	@$(PYTHON) -m venv .venv
	@$(BIN)/pip install --quiet uv
	@$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable ".[$(EXTRAS)]"
	@touch $@
