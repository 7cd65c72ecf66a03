PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: install demo test test-medium test-all test-lowest test-newest gpu-check lint docs notebooks

install: $(READY)

demo: $(READY)
	$(BIN)/bkm demo -o output/demo.png

test: $(READY)
	$(PYTEST) -m 'not medium and not slow'

test-medium: $(READY)
	$(PYTEST) -m 'medium and not slow'

test-all: $(READY) $(VENV)/cuda
	$(PYTEST)

# The quick tier at either end of the supported versions, each in an environment of its own.
test-lowest:
	$(MAKE) test VENV=$(VENV)/lowest PYTHON=python3.11 UV_RESOLUTION=lowest-direct

test-newest:
	$(MAKE) test VENV=$(VENV)/newest PYTHON=python3.13

# The workers share the card, so none may reserve most of its memory.
gpu-check: $(READY)
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(PYTEST) -m 'not slow' tests/estimator/test_exact.py \
		tests/sampler/test_joint.py tests/sampler/test_labels.py tests/sampler/test_steps.py \
		tests/sampler/test_frozen.py tests/pooled/test_posterior.py
	$(BIN)/python -m experiments.benchmarks.gpu_check

# XLA's compiler for CUDA, which needs no card. It is kept apart, or JAX would look for one.
$(VENV)/cuda: $(READY)
	version=$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)') && \
		$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --target $@ \
		jax-cuda12-pjrt==$$version jax-cuda12-plugin==$$version nvidia-cuda-nvcc-cu12
	touch $@

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(READY)
	$(BIN)/mkdocs build --strict

# Runs the notebooks again, and saves them with their outputs.
notebooks: $(READY)
	PATH="$(abspath $(BIN)):$$PATH" python -m experiments.notebooks

# OpenCV's usual wheel needs libGL. Where that is missing, swap in the headless one; the two
# share their files, so the first has to go before the second is put in.
$(READY): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python -e '.[anndata,dinov2,docs,openslide,test,lint]' \
		|| { test -z "$$UV_RESOLUTION" && $(BIN)/python -m pip install --quiet -e '.[anndata,dinov2,docs,openslide,test,lint]'; }
	$(BIN)/python -c 'import cv2' 2>/dev/null || { \
		version=$$($(BIN)/python -c 'from importlib.metadata import version; print(version("opencv-python"))') && \
		$(BIN)/python -m pip uninstall --quiet --yes opencv-python && \
		$(BIN)/python -m pip install --quiet --force-reinstall --no-deps opencv-python-headless==$$version; }
	touch $@
