# Every target sets up what it needs, in $(VENV).
SHELL := bash
PYTHON ?= python3
VENV ?= .venv
OUTER_PATH := $(PATH)
export PATH := $(abspath $(VENV))/bin:$(PATH)
export PYTHONPATH := $(CURDIR):$(CURDIR)/tools:$(CURDIR)/build_support
BIN := $(abspath $(VENV))/bin
OLDEST := $(VENV)-oldest
RUN := $(BIN)/python
NATIVE := $(wildcard csrc/*/* tests/native/* tests/emulator/* benchmarks/*/*.cpp)

.PHONY: demo docs wheel test test-slow test-oldest test-full workflow-check full-digest bench bench-models bench-host bench-runs bench-replay results cliffs battery gallery package-check build gpu-check cuda-check lint format clean

demo: build
	$(RUN) examples/train.py

# Idle OpenMP threads would otherwise spin on the core that the other worker needs.
test test-slow test-oldest test-full cuda-check: export OMP_WAIT_POLICY := passive
PYTEST := -m pytest -q -n 2 --dist loadgroup

test: build
	$(RUN) $(PYTEST) -m "not (slow or full or emulated)" $(ARGS)

test-slow: build
	$(RUN) $(PYTEST) -m slow $(ARGS)

# The same binary serves every torch, so only the tests that lean on its internals run again.
ON_OLDEST := tests/conversion tests/{training/test_compile,training/test_stochastic,project/test_private}.py \
	tests/{gpu/test_generated_code,data/test_loader,data/test_items,data/test_loops}.py
test-oldest: build $(OLDEST)/ready
	$(OLDEST)/bin/python $(PYTEST) -m "not slow" --compile-once $(ON_OLDEST) $(ARGS)
	TRITON_INTERPRET=1 OMP_NUM_THREADS=1 $(OLDEST)/bin/python $(PYTEST) $(ARGS) \
		tests/functions/test_attention_fused.py

# What only the kernels and the packaging can change. Run it before a release, and commit the digest
# that it writes: .ci/run runs it whenever that is out of date.
FULL_SOURCES := csrc build_support tests/native tests/kernels setup.py MANIFEST.in pyproject.toml .github \
	tests/support/native_build.py tools/package_check.sh
test-full: build workflow-check
	$(RUN) $(PYTEST) -m full
	TORCHRAND_TEST_GRAPHS=9 $(RUN) $(PYTEST) -k random_graphs
	$(MAKE) package-check STEPS=wheel
	$(MAKE) --silent --no-print-directory full-digest >.ci/full-digest

workflow-check: build/actionlint/bin/actionlint
	$< .github/workflows/*.yml

build/actionlint/bin/actionlint:
	micromamba create -qy -p ./build/actionlint -c conda-forge actionlint

full-digest:
	@git ls-files -z $(FULL_SOURCES) | xargs -0 cat | sha256sum

bench: build
	$(RUN) benchmarks/cpu.py $(ARGS)

bench-models: build
	$(RUN) benchmarks/models.py $(ARGS)

bench-host: build
	$(RUN) benchmarks/host.py

bench-runs: build
	$(RUN) benchmarks/runs.py

bench-replay: build
	$(RUN) benchmarks/replay.py

cliffs: build
	$(RUN) benchmarks/cliffs.py $(ARGS)

# Measures everything again for this CPU path, and rewrites the docs' tables and chart.
results: build
	rm -rf build/results
	RESULTS=build/results $(MAKE) bench bench-models bench-host bench-runs bench-replay cliffs
	cp build/results/*.json benchmarks/results
	$(RUN) benchmarks/publish.py

battery: build
	$(RUN) tools/battery.py $(ARGS)

gallery: build
	$(RUN) tools/gallery.py

docs: build
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/docs

# One wheel for every supported Python, torch and GPU. CUDA 12's kernels run on a driver for 13 too.
TOOLKIT ?= build/cuda-12
wheel: $(TOOLKIT)/bin/nvcc
	TORCHRAND_CUDA=1 CUDA_HOME=$(abspath $(TOOLKIT)) TORCH_CUDA_ARCH_LIST="7.5;8.0;9.0;10.0;12.0+PTX" \
		$(MAKE) package-check STEPS="wheel cuda"
	mkdir -p dist
	cp build/package-check/*.whl build/package-check/*.tar.gz dist

build/cuda-12/bin/nvcc:
	micromamba create -qy -p ./build/cuda-12 -c conda-forge cuda-{nvcc-impl,cudart-static,cudart-dev}=12.9

package-check:
	PATH="$(OUTER_PATH)" PYTHON=$(PYTHON) tools/package_check.sh $(STEPS)

build: torchrand/_kernels/_entry.abi3.so

# A torch without CUDA could not use the CUDA kernels, so they are skipped unless they are asked for.
torchrand/_kernels/_entry.abi3.so: $(VENV)/ready setup.py $(wildcard csrc/*/* build_support/*.py)
	@echo "Compiling the kernels, which takes a few minutes. The log is build/log."
	@mkdir -p build
	@TORCHRAND_CUDA=$${TORCHRAND_CUDA:-$$($(RUN) -c 'import torch; print("" if torch.version.cuda else 0)')} \
		$(RUN) setup.py build_ext --inplace >build/log 2>&1 || { cat build/log; exit 1; }
	@grep "^torchrand:" build/log || true
	@touch $@

$(VENV)/ready: requirements-dev.txt
	@$(PYTHON) build_support/build_settings.py
	$(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install -r requirements-dev.txt
	@touch $@

# With the Python at hand, since a GPU machine may have no network. STEPS picks some of the steps.
gpu-check:
	PATH="$(OUTER_PATH)" PYTHON=$(PYTHON) tools/gpu_check.sh $(STEPS)

# What can be checked without a GPU. It needs a CUDA toolkit, and installs torch's CUDA build.
cuda-check: build $(OLDEST)/ready
	$(OLDEST)/bin/python tools/triton_check.py
	PATH="$(abspath $(OLDEST))/bin:$(OUTER_PATH)" $(OLDEST)/bin/python tools/cuda_check.py
	$(RUN) $(PYTEST) -m emulated tests/gpu $(ARGS)

# The oldest supported torch, whose build on PyPI is for CUDA 13. Its Triton's interpreter fails
# with a later NumPy. PyPI's torchvision needs such a build, so its tests run here.
$(OLDEST)/ready:
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install torch==2.11.0 "numpy<2.3" scipy ninja "setuptools>=77" \
		pytest pytest-xdist expecttest torchvision timm
	@touch $@

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/ready
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

clean:
	rm -rf build torchrand/_kernels/*.so torchrand/_kernels/_cuda.json
