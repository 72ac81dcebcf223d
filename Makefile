# Each target makes the virtual environment, and rebuilds convolt in it, when it has to.
PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
VENV ?= .venv
BIN := $(VENV)/bin
SOURCES := pyproject.toml CMakeLists.txt $(shell find csrc -type f)
CPP := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

# An isolated build has new paths each time, and would compile everything again.
INSTALL := $(BIN)/pip install --quiet --no-build-isolation --config-settings=build-dir=build/make --editable
BUILD_REQUIRES := import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"])
CMAKE := PATH="$(abspath $(BIN)):$$PATH" cmake

.PHONY: demo test lint test-kernels test-emulated test-installs
.NOTPARALLEL:

demo: $(VENV)/.built
	$(BIN)/convolt bench --quick
	$(BIN)/convolt train

test: $(VENV)/.with-test
	$(BIN)/pytest

lint: $(VENV)/.with-test $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/mypy

test-kernels: build/sanitized/check build/clang/check
	build/sanitized/check 0 3000
	build/clang/check 301000 2000

# QEMU 7 faults on the lanes that a masked AVX2 load leaves out.
test-emulated: build/aarch64/check build/host/check
	qemu-aarch64 -L /usr/aarch64-linux-gnu build/aarch64/check 10000 300
	qemu-x86_64 -cpu Haswell,check=off build/host/check 20000 300 --no-guard-pages
	qemu-x86_64 -cpu Nehalem build/host/check 30000 300

test-installs: $(VENV)/.with-test
	$(BIN)/pytest tests/installs.py

$(VENV)/.tools: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet cmake ninja $$($(BIN)/python -c '$(BUILD_REQUIRES)')
	touch $@

$(VENV)/.built: $(SOURCES) $(VENV)/.tools
	$(INSTALL) .
	touch $@

$(VENV)/.with-%: $(SOURCES) $(VENV)/.tools
	$(INSTALL) '.[$*]'
	touch $@ $(VENV)/.built

build/sanitized/check: OPTIONS := -DCONVOLT_SANITIZE=ON
build/clang/check: OPTIONS := -DCMAKE_CXX_COMPILER=clang++
build/aarch64/check: OPTIONS := -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
build/%/check: $(SOURCES) $(wildcard tests/native/*) $(VENV)/.tools
	$(CMAKE) -S . -B $(@D) -G Ninja -DCMAKE_BUILD_TYPE=Release -DCONVOLT_TESTS=ON $(OPTIONS)
	$(CMAKE) --build $(@D)
	touch $@
