# Each target sets up what it needs, in .venv and build/. It takes Linux, Python 3.10+ and g++ 12+.

PYTHON ?= python3
TORCH ?= torch==2.13.0
NEWEST_TORCH ?= torch==2.14.1
JOBS ?= $(shell nproc)

BIN := $(CURDIR)/.venv/bin
NEWEST := $(CURDIR)/.venv-newest/bin
SOURCES := $(shell find csrc -type f) CMakeLists.txt setup.py pyproject.toml
CPP_FILES := $(shell find csrc tests -regex '.*\.\(cpp\|hpp\|h\|cu\|cuh\|inc\)')

OWN_PATH := $(PATH)
export PATH := $(BIN):$(PATH)

.PHONY: demo test test-slow test-cpp test-newest test-package test-gpu lint bench soak clean
.PHONY: test-gpu-first test-gpu-rest bench-gpu gpu-extension

demo: .venv/installed
	symmem demo

test: .venv/installed build/nvidia
	python -m pytest -n $(JOBS) -m 'not slow' $(PYTEST_ARGS)

# The rest of the Python suite: whole training runs, torch.compile and the like.
test-slow: .venv/installed build/nvidia build/distilgpt2
	python -m pytest -n $(JOBS) -m slow $(PYTEST_ARGS)

# The C++ tests, under AddressSanitizer with UBSan and under ThreadSanitizer.
test-cpp: test-cpp-address,undefined test-cpp-thread

test-cpp-%: .venv/tools
	cmake -S . -B build/$(subst $(comma),-,$*) -G Ninja --log-level=WARNING -DSYMMEM_PYTHON=OFF \
	  -DSYMMEM_TESTS=ON -DSYMMEM_WERROR=ON -DSYMMEM_SANITIZE=$*
	cmake --build build/$(subst $(comma),-,$*) -j $(JOBS) -- --quiet
	build/$(subst $(comma),-,$*)/tests/cpp/symmem_tests
comma := ,

# The tests that depend on torch's version, on the newest. The extension is the same file.
test-newest: .venv/installed build/nvidia .venv-newest/ready build/wheel
	$(NEWEST)/pip install -q --no-deps --force-reinstall dist/*.whl
	$(NEWEST)/python -m pytest -n $(JOBS) -m every_torch $(PYTEST_ARGS)

# One wheel, built from the sdist in isolation, runs outside the checkout beside each torch.
test-package: .venv/installed .venv-newest/ready build/wheel
	tests/packaging/check.sh dist/*.whl $(BIN)/python $(NEWEST)/python

# These use $(PYTHON) as it is, so need no network: it must have a CUDA build of torch, Triton,
# pytest, cloudpickle, setuptools, pybind11, cmake and ninja. See docs/gpu.md.
GPU_TOOLS = $(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_path('scripts'))")
GPU_PYTHON = PYTHONPATH=$(CURDIR) PYTHONUNBUFFERED=1 $(PYTHON)
GPU_PYTEST = -m pytest tests/gpu -v -rfE --durations=10 $(PYTEST_ARGS)
# With the build, the first part then ends within 10 minutes, and still prints its summary.
GPU_FIRST_SECONDS ?= 450

test-gpu test-gpu-% bench-gpu bench-gpu-% gpu-extension: export PATH := $(OWN_PATH)

test-gpu: gpu-extension
	$(MAKE) -k -j1 test-gpu-first test-gpu-rest bench-gpu

test-gpu-first: gpu-extension
	timeout --foreground -s INT $(GPU_FIRST_SECONDS) env $(GPU_PYTHON) $(GPU_PYTEST) --gpu-part=first

test-gpu-rest: gpu-extension
	$(GPU_PYTHON) $(GPU_PYTEST) --gpu-part=rest

# The tests whose names contain a word, such as OneCardMemory.
test-gpu-%: gpu-extension
	$(GPU_PYTHON) $(GPU_PYTEST) --gpu-part=both -k $*

GPU_BENCHMARKS := simulated_ranks allocation collectives
bench-gpu: gpu-extension
	$(MAKE) -k -j1 $(GPU_BENCHMARKS:%=bench-gpu-%)

bench-gpu-%: gpu-extension
	$(GPU_PYTHON) benchmarks/gpu_$*.py

# It goes by the sources' contents, since copying a checkout to a machine changes their dates.
gpu-extension:
	@built="$$( ($(PYTHON) -VV; cat $(sort $(SOURCES))) | sha256sum)"; \
	if [ "$$built" != "$$(cat build/gpu/built 2>/dev/null)" ]; then \
	  rm -f build/gpu/built && \
	  PATH="$(GPU_TOOLS):$$PATH" $(PYTHON) setup.py -q build_ext --inplace --build-temp build/gpu && \
	  echo "$$built" > build/gpu/built; \
	fi

lint: .venv/installed
	ruff format --check .
	ruff check .
	mypy
	lint-imports --no-cache --no-logo
	@echo clang-format; clang-format --dry-run -Werror $(CPP_FILES)
	cmake -S . -B build/tidy -G Ninja --log-level=WARNING -DPython_EXECUTABLE=$(BIN)/python
	sed -n 's/.*"file": "\(.*\)".*/\1/p' build/tidy/compile_commands.json | \
	  xargs -P $(JOBS) -n 1 clang-tidy --quiet -p build/tidy
	ls csrc/torch/*.cpp | xargs -P $(JOBS) -I {} clang-tidy --quiet {} -- -std=c++20 -iquote csrc \
	  $$(python -c "import sysconfig as s; print('-isystem', s.get_path('include'), \
	                '-isystem', s.get_path('platlib') + '/torch/include')")

# Open MPI and OpenSHMEM take part if they are installed: see docs/performance.md. Intel MPI has an
# environment of its own, since its launchers have the same names.
bench: .venv/installed
	pip install -q matplotlib
	pip install -q mpi4py || true
	$(PYTHON) -m venv build/impi && build/impi/bin/pip install -q impi-rt || true
	if command -v oshcc >/dev/null; then pip install -q shmem4py || true; fi
	python benchmarks/compare.py
	python benchmarks/latency.py --plot docs/images/latency.png
	python benchmarks/one_sided.py
	python benchmarks/training.py
	python -m benchmarks.hosts
	TORCH_CPP_LOG_LEVEL=ERROR python benchmarks/growth.py
	python benchmarks/diagnostics.py
	python -m benchmarks.races
	python benchmarks/gpu_calls.py

soak: .venv/installed
	python -m tests.soak $(SOAK_ARGS)

clean:
	rm -rf .venv .venv-newest build dist symmem.egg-info symmem/*.so

.venv/tools: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q '$(TORCH)' -r requirements-dev.txt
	touch $@

.venv/installed: .venv/tools $(SOURCES)
	MAKEFLAGS= $(BIN)/pip install -q --no-build-isolation -e .
	touch $@

.venv-newest/ready:
	$(PYTHON) -m venv .venv-newest
	$(NEWEST)/pip install -q '$(NEWEST_TORCH)' cloudpickle expecttest numpy pytest pytest-xdist
	touch $@

# NVIDIA's own library, headers and compiler, which tests/backends/nvshmem checks our code against.
build/nvidia: tests/backends/nvshmem/requirements.txt .venv/tools
	$(BIN)/pip install -q --no-deps --upgrade --target $@ -r $<
	touch $@

# The model that tests/leaks trains. It is fetched here, since the tests reach only loopback.
build/distilgpt2: .venv/tools
	hf download distilbert/distilgpt2 config.json model.safetensors tokenizer.json vocab.json \
	  merges.txt --quiet --local-dir $@.part
	rm -rf $@ && mv $@.part $@ && touch $@

build/wheel: .venv/tools $(SOURCES) $(shell find symmem _symmem_launch _symmem_pytest -name '*.py')
	rm -rf dist
	python -m build --quiet
	mkdir -p build && touch $@
