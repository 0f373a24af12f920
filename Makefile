# Targets set up what they need on first use. Paths are relative, so that the checkout's own may
# hold spaces.

PYTHON ?= python3
BIN := .venv/bin
WORKERS ?= 2

CPP_FILES = $(shell find $(wildcard src include tests bench examples) -name '*.cpp' -o -name '*.h')
CUDA_EXTRA := $(if $(shell command -v nvcc),.venv/has-cuda-test)
LAUNCHER := $(if $(shell command -v ccache),-DCMAKE_CXX_COMPILER_LAUNCHER=ccache)

.PHONY: help demo test test-wheel test-cmake test-large fuzz op-sweep sanitize gpu-check bench public-models
.PHONY: lint format build extension clean
.NOTPARALLEL:
.PRECIOUS: .venv/has-%

help:
	@echo "make demo           train a character model, eager beside fused"
	@echo "make test           run the C++ and Python tests (ARGS go to pytest)"
	@echo "make test-wheel     build a wheel and use it away from the checkout"
	@echo "make test-cmake     build libtorch programs through FetchContent and cmake --install"
	@echo "make test-large     run the tests that take minutes or many gigabytes"
	@echo "make fuzz           compare random loops with eager (ARGS=--help lists the options)"
	@echo "make op-sweep       put each of PyTorch's differentiable ops on a recurrence, and count"
	@echo "make sanitize       run tests under the address, undefined and thread sanitizers"
	@echo "make bench          run the benchmarks (ARGS=--help lists the options)"
	@echo "make public-models  install packages from PyPI, and compile their models unchanged"
	@echo "make gpu-check      test and time on a GPU, offline (see docs/cuda.md)"
	@echo "make lint           check format, style and types"
	@echo "make format         format the sources"
	@echo "make build          build the extension and the C++ tests"

demo: extension .venv/has-demo
	$(BIN)/python examples/char_demo.py $(ARGS)

test: build .venv/has-test $(CUDA_EXTRA)
	$(BIN)/ctest --test-dir build --output-on-failure
	$(BIN)/python -m pytest -n $(WORKERS) $(ARGS)

test-wheel: .venv/has-test
	$(BIN)/python -m pytest -m packaging tests/test_packaging.py

test-cmake: extension .venv/has-test
	$(BIN)/python -m pytest -m from_source tests/libtorch

test-large: extension .venv/has-test .venv/has-compiler
	$(BIN)/python -m pytest -m large

fuzz: extension .venv/has-test
	PYTHONPATH=tests/support $(BIN)/python tests/fuzz/fuzz.py $(ARGS)

op-sweep: extension .venv/has-test
	$(BIN)/python tests/support/op_sweep.py $(ARGS)

sanitize: .venv/has-test
	$(BIN)/python tools/sanitize.py $(ARGS)

bench: extension .venv/has-bench
	$(BIN)/python bench/run.py $(ARGS)

# Kept out of .venv, and without dependencies, since some of those would replace PyTorch.
build/public: bench/public_packages.txt | .venv/ready
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $@ --requirement $<

public-models: extension .venv/has-bench .venv/has-demo build/public
	PYTHONPATH=build/public $(BIN)/python bench/compatibility.py $(ARGS)

gpu-check:
	"$(PYTHON)" tools/gpu_check.py $(ARGS)

lint: .venv/has-lint $(CUDA_EXTRA)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python tools/check_layers.py
	@$(BIN)/python tools/tidy.py $(CPP_FILES)

format: .venv/has-lint
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CPP_FILES)

build: extension
	$(BIN)/cmake --build build

# Installed aside and then renamed, so that a running process keeps the copy that it loaded.
extension: build/build.ninja
	$(BIN)/cmake --build build --target _core
	$(BIN)/cmake --install build --component python --prefix build/stage
	mv -f build/stage/loopfuse/_core* python/loopfuse/
	@$(BIN)/cmake --install build --component libtorch --prefix python > /dev/null

build/build.ninja: | .venv/ready
	$(BIN)/cmake -S . -B build -G Ninja -DLOOPFUSE_PYTHON=ON -DLOOPFUSE_TESTS=ON $(LAUNCHER) \
	  -DCMAKE_MAKE_PROGRAM="$(CURDIR)/$(BIN)/ninja" -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python"

.venv/ready:
	"$(PYTHON)" tools/make_venv.py
	@touch $@

.venv/has-%: pyproject.toml | .venv/ready
	$(BIN)/python tools/install_extra.py $*
	@touch $@

clean:
	rm -rf build dist python/loopfuse/_core*.so python/loopfuse/cpp
