# `demo`, `test`, `test-cpp` and `lint` make an environment of their own in .venv.
# `test-gpu` and `bench` need PyTorch, so they use $(PYTHON) as it is, and no network.

PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
SITE := build/site
CORE := pyproject.toml CMakeLists.txt $(shell find cmake cpp src/gpuheap/include -type f)
PACKAGE := $(CORE) $(shell find src -type f -not -path '*/__pycache__/*')
CXX_FILES = $(shell find cpp src tests benchmarks examples -name '*.cpp' -o -name '*.hpp' -o -name '*.h' -o -name '*.c' -o -name '*.cu' -o -name '*.cuh')
WITH_SITE := PYTHONPATH=$(CURDIR)/$(SITE) PYTHONUNBUFFERED=1

DEMO_TRACE := benchmarks/traces/gpt2_varlen.csv.xz
DEMO_DRIVER := from gpuheap._base import drivers as d; \
  fits = not d.cuda_problem() and d.devices("cuda")[0].free_bytes() > 24 << 30; \
  print("cuda" if fits else "host")

PARTS ?=
RESULTS ?= build/bench.json
GPU_TEST_PROCESSES ?= 8
SOAK_OPERATIONS ?= 100000000
GPU_SOAK_OPERATIONS ?= 15000000
DIFFERENTIAL_FLAGS ?=
PYTHON_SPECS ?= python python=3.14
STACK_TESTS := tests/recording/test_recording.py tests/recording/test_leak_check.py

# The builds that these recipes start choose their own number of jobs.
unexport MAKEFLAGS

.PHONY: test-newest-python test-install test-torchrun test-numpy-suite test-gpu-suites soak soak-gpu
.PHONY: test-differential test-differential-gpu
.PHONY: demo test test-cpp test-bridge test-bridge-gpu test-gpu bench lint format clean

demo: .venv/installed build/simulator/lose_memory
	$(BIN)/gpuheap run --limit 1GiB examples/fragmentation.py
	$(BIN)/gpuheap replay --driver $$($(BIN)/python -c '$(DEMO_DRIVER)') $(DEMO_TRACE)
	$(BIN)/gpuheap run --driver host -o build/demo.gpuheap examples/three_mistakes.py
	$(BIN)/gpuheap report --top 3 build/demo.gpuheap
	$(BIN)/gpuheap check --driver host --html build/demo.html examples/three_mistakes.py; [ $$? = 1 ]
	@echo "The overrun, the leak and the needless copy are also on the page build/demo.html"
	LD_LIBRARY_PATH=$(CURDIR)/build/simulator $(BIN)/gpuheap run --limit 64MiB build/simulator/lose_memory; [ $$? = 1 ]

# A C program that knows nothing of gpuheap, and the simulated NVIDIA driver that the tests use.
build/simulator/lose_memory: examples/cuda/lose_memory.c .venv/installed
	headers=$$(PYTHONPATH=tests $(BIN)/python -m support.simulated_cuda $(@D)) && \
	  $(CC) -g -I"$$headers" $< $(@D)/libcuda.so.1 -o $@

# The tests start Python very often, and under PYTHONDONTWRITEBYTECODE each start would compile anew.
# Each would also start threads for NumPy, which spin for longer than most of these programs run.
test: .venv/installed
	$(BIN)/python -m compileall -q src tests/support
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto --dist worksteal -m 'not (gpu and whole_gpu)' $(PYTEST_FLAGS)

# Needs doctest's header: `apt-get install doctest-dev`.
test-cpp: .venv/tools
	for sanitizers in address,undefined thread; do \
	  folder=build/tests-$${sanitizers%,*} && \
	  PATH=$(BIN):$$PATH cmake -S . -B $$folder -G Ninja -DPython_EXECUTABLE=$(BIN)/python \
	    -DGPUHEAP_TESTS=ON -DGPUHEAP_SANITIZE=$$sanitizers --log-level=WARNING && \
	  $(BIN)/cmake --build $$folder && setarch -R $$folder/core_tests && \
	  setarch -R $$folder/core_tests --test-suite=checked --no-skip || exit; \
	done

# Downloads the oldest and the newest PyTorch that the bridge supports, once. Needs doctest's header.
test-bridge: .venv/installed .venv/linters
	PYTHONPATH=$(CURDIR)/tests $(BIN)/python tools/check_bridge.py build/pytorch $(TORCH_RELEASES)

# Runs the programs that `test-bridge` has built, on this machine or on another.
test-bridge-gpu: $(SITE)/installed
	build/pytorch/portable/run.sh $(SITE)/gpuheap

# Builds twice from nothing, and downloads the dependencies into a temporary environment.
test-install: .venv/tools
	$(BIN)/python tools/check_install.py

test-gpu: $(SITE)/installed
	$(WITH_SITE) $(PYTHON) -m gpuheap doctor --driver cuda
	$(WITH_SITE) $(PYTHON) -m pytest --require-gpu -m 'gpu and not whole_gpu' \
	  -n $(GPU_TEST_PROCESSES) --maxschedchunk 1 -p no:benchmark $(PYTEST_FLAGS); shared=$$?; \
	$(WITH_SITE) $(PYTHON) -m pytest --require-gpu -m 'gpu and whole_gpu' \
	  $(PYTEST_FLAGS) && exit $$shared

# The libraries' own tests, with and without gpuheap. These need expecttest, filecheck and cffi too.
test-gpu-suites: $(SITE)/installed
	$(WITH_SITE) $(PYTHON) -m tools.library_suites --logs build/suites $(SUITE_FLAGS) numba torch

test-numpy-suite: .venv/installed
	$(BIN)/python -m tools.library_suites --logs build/suites $(SUITE_FLAGS) numpy

test-torchrun: .venv/installed build/torchrun/installed
	PYTHONPATH=$(CURDIR)/build/torchrun PYTHONDONTWRITEBYTECODE= $(BIN)/python -c 'import torch.distributed.run'
	PYTHONPATH=$(CURDIR)/build/torchrun $(BIN)/pytest tests/launching/test_run_processes.py -k torchrun

# The stack reader depends on the interpreter's internals, which change with each release of Python.
# Needs micromamba. The second of PYTHON_SPECS is the newest release whose frames are read directly.
test-newest-python: .venv/tools
	for spec in $(PYTHON_SPECS); do \
	  rm -rf build/conda build/conda-build && \
	  micromamba create --quiet --yes --prefix $(CURDIR)/build/conda --override-channels \
	    --channel conda-forge $$spec pip && \
	  PATH=$(BIN):$$PATH build/conda/bin/python -m pip install --quiet --no-compile \
	    --root-user-action ignore -Cbuild-dir=build/conda-build . pytest pytest-timeout && \
	  PYTHONDONTWRITEBYTECODE= build/conda/bin/python -m pytest -m 'not gpu' $(STACK_TESTS) || exit; \
	done

test-differential: .venv/installed
	PYTHONPATH=$(CURDIR)/tests $(BIN)/python -m differential host $(DIFFERENTIAL_FLAGS)

test-differential-gpu: $(SITE)/installed
	PYTHONPATH=$(CURDIR)/$(SITE):$(CURDIR)/tests $(PYTHON) -m differential gpu $(DIFFERENTIAL_FLAGS)

soak: .venv/installed
	$(BIN)/python tests/soak/run.py host $(SOAK_OPERATIONS)

soak-gpu: $(SITE)/installed
	$(WITH_SITE) $(PYTHON) tests/soak/run.py cuda $(GPU_SOAK_OPERATIONS)

bench: $(SITE)/installed
	$(WITH_SITE) $(PYTHON) -m benchmarks --results $(RESULTS) $(PARTS)

lint: .venv/installed .venv/linters
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/python tools/tidy.py build/editable

format: .venv/linters
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

clean:
	rm -rf .venv build

# The build's tools stay in the environment, so that a rebuild compiles only what changed.
.venv/tools: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb")); \
	  print(*project["build-system"]["requires"], "cmake", "ninja", sep="\n")' > $@.txt
	$(BIN)/pip install --quiet -r $@.txt
	touch $@

.venv/installed: .venv/tools $(CORE)
	PATH=$(BIN):$$PATH pip install --quiet --no-build-isolation -Cbuild-dir=build/editable -e '.[test]'
	touch $@

.venv/linters: .venv/tools tools/linters.txt
	$(BIN)/pip install --quiet -r tools/linters.txt
	touch $@

# Apart from .venv, whose tests must see a machine without PyTorch. A CPU build is enough.
build/torchrun/installed: | .venv/tools
	$(BIN)/pip install --quiet --no-compile --upgrade --target build/torchrun torch==2.13.0
	touch $@

$(SITE)/installed: $(PACKAGE)
	$(PYTHON) -m pip install --quiet --no-build-isolation --no-deps --upgrade --target $(SITE) \
	  -Cbuild-dir=build/site-build .
	touch $@
