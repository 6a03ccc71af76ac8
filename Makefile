PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PYTEST := -m pytest -n 2 --dist loadgroup
# Null CUDA stands in for libraries that only Linux has.
ON_NULL_CUDA := $(if $(filter Linux,$(shell uname)),$(BIN)/python -m tests.nullcuda,true) \
	$(PYTEST) tests/cuda

.PHONY: demo test test-all test-versions test-oldest test-hub docs lint benchmark gpu-report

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

# Other versions have environments of their own, under build/.
ON_OTHER_VERSIONS ?= tests/test_conformance.py tests/_compat tests/test_promises.py \
	tests/saving/test_resume.py
OLDEST_PYTHON ?= 3.10

build/oldest/.installed: ENV_PYTHON = $(OLDEST_PYTHON)
build/oldest/.installed: ENV_EXTRAS = dev
build/hub/.installed: ENV_EXTRAS = dev,hub,orbax
build/colab/.installed: ENV_EXTRAS = dev,hub
build/%/.installed: tests/%.txt $(INSTALLED)
	@# The variable lets pyenv's shims find that version.
	PYENV_VERSION=$(ENV_PYTHON) $(BIN)/uv venv --quiet --allow-existing \
		--python $(or $(ENV_PYTHON),$(BIN)/python) $(@D)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(@D) \
		--editable ".[$(ENV_EXTRAS)]" -c $<
	@touch $@

build/keras-%: $(INSTALLED)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --target $@ "keras==$*.*"

test-oldest: build/oldest/.installed
	build/oldest/bin/python $(PYTEST) -m "not slow" $(ON_OTHER_VERSIONS) tests/cluster tests/dask

test-hub: build/hub/.installed build/colab/.installed
	build/hub/bin/python $(PYTEST) -m "not slow" tests/hub $(ON_OTHER_VERSIONS) tests/test_docs.py \
		tests/cluster/test_workers.py tests/steps/test_callbacks.py::test_orbax_checkpoint
	build/colab/bin/python $(PYTEST) -m "not slow" tests/hub $(ON_OTHER_VERSIONS)

# A few tests on each version of Keras but the latest, which `make test` has.
test-versions: build/oldest/.installed build/hub/.installed \
		build/keras-3.11 build/keras-3.12 build/keras-3.13 build/keras-3.14
	build/oldest/bin/python $(PYTEST) @tests/quick_versions.txt tests/_compat/test_tensorflow.py \
		tests/dask/test_fit.py::test_the_history_weights_and_optimizer_are_one_devices
	PYTHONPATH=$(CURDIR)/build/keras-3.11 build/oldest/bin/python $(PYTEST) @tests/quick_versions.txt
	PYTHONPATH=$(CURDIR)/build/keras-3.12 build/oldest/bin/python $(PYTEST) @tests/quick_versions.txt
	PYTHONPATH=$(CURDIR)/build/keras-3.13 $(BIN)/python $(PYTEST) @tests/quick_versions.txt
	PYTHONPATH=$(CURDIR)/build/keras-3.14 $(BIN)/python $(PYTEST) @tests/quick_versions.txt
	build/hub/bin/python $(PYTEST) @tests/quick_versions.txt @tests/quick_hub.txt

EXTRAS ?= dev$(if $(shell command -v nvidia-smi),$(COMMA)cuda)
COMMA := ,
$(INSTALLED): setup.cfg
	@echo "Installing into .venv, once."
	@$(PYTHON) -m venv .venv
	@$(BIN)/pip install --quiet uv
	@$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable ".[$(EXTRAS)]"
	@touch $@
