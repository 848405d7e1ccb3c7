PYTHON ?= python3
WERROR ?= OFF
BIN := $(CURDIR)/.venv/bin
PIP := $(BIN)/python -m pip
export PATH := $(BIN):$(PATH)

NATIVE := $(shell find src bindings cmake -type f -not -name '*.pyc') CMakeLists.txt
CXX_FILES := $(shell find src bindings tests/cpp tests/cuda tests/device tests/emulated examples bench tools \
  -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
# Where Linux randomises addresses widely, it can load a program onto a sanitizer's own memory.
FIXED_ADDRESSES = $(shell setarch -R true 2>/dev/null && echo setarch -R)

# CMake looks for GoogleTest again if it was missing before. The tests' tensors are small, so their
# threads would spend more time spinning than working, and the programs run side by side instead.
NO_GTEST = grep -q GTest_DIR-NOTFOUND build/CMakeCache.txt
define run_cpp_tests
@if $(NO_GTEST); then cmake build >/dev/null; fi
@if $(NO_GTEST); then echo "Skipping the C++ tests, which need GoogleTest."; else \
  cmake --build build --target $1 && printf '%s\n' $(addprefix build/,$1) | \
  OMP_WAIT_POLICY=passive xargs -P3 -I{} env {} --gtest_brief=1; fi
endef

# The tests start Python thousands of times, which need not compile the package each time. Many wait
# on timeouts, so there is one more worker than there are cores.
define run_pytest
$(BIN)/python -m compileall -q python
$(BIN)/pytest -q -n $$(($$(getconf _NPROCESSORS_ONLN) + 1)) --maxprocesses 4 --dist worksteal
endef

.PHONY: setup demo pipeline test lint format bench example gym gates cuda-compile cuda-traffic gpu-check always
.PHONY: quick test-packages lint-python lint-cpp sanitize sanitize-memory sanitize-threads fuzz

setup: build/.installed

demo: setup
	$(BIN)/python examples/demo/run.py $(ARGS)

pipeline: setup
	$(BIN)/python examples/demo/pipeline.py $(ARGS)

test: test-packages example .venv/.dev
	cmake --build build --target _gpu_check host_device_plug_in
	$(call run_cpp_tests,engine_tests cuda_tests device_tests)
	$(run_pytest)

# The engine's own tests, and whole runs against PyTorch. Name other tests: make quick TESTS="lora gym"
TESTS ?= layers formats training
quick: setup .venv/.dev
	$(BIN)/ruff check
	$(call run_cpp_tests,engine_tests)
	$(run_pytest) $(TESTS:%=tests/python/test_%.py) tests/python/test_gradients.py::test_the_gradient_of_a_step

test-packages:
	@PYTHON=$(PYTHON) tools/system_packages.sh build
	@tools/system_packages.sh test

sanitize: sanitize-threads sanitize-memory

# AddressSanitizer and UndefinedBehaviorSanitizer need all of the engine compiled again.
sanitize-memory: .venv/.tools
	SAMESTEP_CUDA=0 cmake -S . -B build/asan -G Ninja -DCMAKE_BUILD_TYPE=Sanitize \
	  -DPython_EXECUTABLE=$(BIN)/python
	cmake --build build/asan --target engine_tests
	$(FIXED_ADDRESSES) build/asan/engine_tests --gtest_brief=1

# ThreadSanitizer cannot see how OpenMP's threads wait for each other, so kernels get one.
sanitize-threads: setup
	cmake --build build --target thread_tests
	OMP_NUM_THREADS=1 TSAN_OPTIONS=halt_on_error=1 $(FIXED_ADDRESSES) build/thread_tests --gtest_brief=1

fuzz: setup
	$(PIP) install -q --group fuzz
	PYTHONPATH=tools $(BIN)/python -m fuzz $(ARGS)

# Needs no GPU. Compiles and links all CUDA code for three generations, and checks the result.
cuda-compile: setup
	command -v nvcc >/dev/null || { $(PIP) install -q --group nvcc && cmake build; }
	$(PIP) install -q --group disassembler
	cmake --build build --target cuda_compile
	$(BIN)/python tools/cuda_report.py build/cuda_checked

# Needs no GPU. See bench/cuda_traffic/README.md.
cuda-traffic: setup
	cmake --build build --target cuda_traffic
	build/cuda_traffic

# Downloads nothing, so it does not depend on setup. See tools/gpu_check/README.md.
gpu-check:
	@PYTHONPATH=tools$${PYTHONPATH:+:$$PYTHONPATH} $(or $(wildcard $(BIN)/python),$(PYTHON)) -m gpu_check $(ARGS)

lint: lint-python lint-cpp

lint-python: setup .venv/.dev
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

lint-cpp: setup .venv/.dev
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/python tools/tidy.py build

format: .venv/.dev
	@$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

bench: setup
	cmake --build build --target _bench
	$(BIN)/python bench/run.py $(ARGS)

gates: setup .venv/.dev
	PYTHONPATH=tools $(BIN)/python -m gates $(ARGS)

example: setup
	cmake --build build --target train_without_python

# Name more servers' files as recipes do: make gym GYM_CONFIGS=resources_servers/mcqa/configs/mcqa.yaml
gym:
	tools/gym_setup.sh build/gym responses_api_models/vllm_model/configs/vllm_model_for_training.yaml \
	  $(foreach name,example_single_tool_call workplace_assistant,resources_servers/$(name)/configs/$(name).yaml) \
	  $(GYM_CONFIGS)

# The build runs in .venv and not in isolation, so that it is incremental.
.venv/.tools: pyproject.toml
	@PYTHON=$(PYTHON) tools/system_packages.sh build
	@test -x $(BIN)/python || $(PYTHON) -c "import sys; sys.version_info >= (3, 11) or sys.exit('Samestep needs Python 3.11 or newer. Name one: make PYTHON=python3.12')"
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) install -q 'pip>=25.1'
	$(BIN)/python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['build-system']['requires'], sep='\n')" > .venv/build.txt
	$(PIP) install -q -r .venv/build.txt cmake ninja
	touch $@

.venv/.dev: .venv/.tools
	$(PIP) install -q --group dev
	touch $@

# It changes only when these variables do, and the build then follows them.
build/.variables: always
	@mkdir -p build
	@wish='$(SAMESTEP_CUDA) $(SAMESTEP_CUDA_ARCHS) $(SAMESTEP_EMULATE)'; echo "$$wish" | cmp -s - $@ || echo "$$wish" > $@

build/.installed: .venv/.tools build/.variables $(NATIVE)
	@echo "Building the engine. The first time takes some minutes."
	$(PIP) install -q --no-build-isolation --editable . --config-settings build-dir=build \
	  --config-settings cmake.define.CMAKE_COMPILE_WARNING_AS_ERROR=$(WERROR)
	touch $@
