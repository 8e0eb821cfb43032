# A thin front for the CMake presets and the tools of the checks.

CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/nanhunt
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
VENV = $(CACHE)/venv
# Without cached bytecode, each process that a test starts compiles its framework anew.
IN_VENV = env -u PYTHONDONTWRITEBYTECODE PATH="$(CURDIR)/build:$(VENV)/bin:$$PATH" PYTHONPATH="$(CURDIR)/python" OMP_NUM_THREADS=1
CPP_FILES = $(shell find app lib tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

# Each framework gets processes of its own, as it does in a user's program.
TENSORFLOW_TESTS = $(wildcard tests/python/test_tensorflow_*.py tests/python/test_keras_*.py)
JAX_TESTS = $(wildcard tests/python/test_jax_*.py)
OTHER_TESTS = $(filter-out $(TENSORFLOW_TESTS) $(JAX_TESTS),$(wildcard tests/python/test_*.py))
MARKS = not full
GPU_ARCHITECTURES ?= 80;90
PYTEST = $(IN_VENV) pytest -q -n $(JOBS) -m "$(MARKS)"

.PHONY: configure build demo test test-full test-build test-cpp test-sanitized test-python lint format
.PHONY: accuracy fidelity fuzz packages gpu-bundle gpu-rehearsal clean
.NOTPARALLEL:

configure:
	@tools/system_packages.sh
	cmake --preset release

build: configure
	cmake --build --preset release --parallel $(JOBS)

# Status 1 says that a failure was found, which is what the demo is for.
demo: configure
	cmake --build --preset release --parallel $(JOBS) --target nanhunt
	build/nanhunt bisect testdata/demo.h5; test $$? -eq 1

test: lint test-cpp test-sanitized test-python

test-full: MARKS = full or not full
test-full: test accuracy fidelity

test-build:
	@tools/system_packages.sh test
	@tools/python_environment.sh "$(VENV)" tests/requirements.txt
	cmake --preset test
	cmake --build --preset test --parallel $(JOBS)

test-cpp: test-build
	ctest --preset test --parallel $(JOBS)

test-sanitized: test-build
	cmake --preset sanitize
	cmake --build --preset sanitize --parallel $(JOBS)
	ctest --preset sanitize --parallel $(JOBS)

test-python: test-build
	$(PYTEST) $(OTHER_TESTS)
	$(PYTEST) $(TENSORFLOW_TESTS)
	$(PYTEST) $(JAX_TESTS)

lint: test-build
	@clang-format --dry-run --Werror $(CPP_FILES)
	$(IN_VENV) ruff format --check .
	$(IN_VENV) ruff check .
	$(IN_VENV) mypy
	$(IN_VENV) tools/tidy.py build "$(CACHE)/tidy" --jobs $(JOBS)

format: test-build
	@clang-format -i $(CPP_FILES)
	$(IN_VENV) ruff format .

accuracy: test-build
	$(IN_VENV) bench/accuracy/score.py $(dir $(wildcard bench/accuracy/*/truth.json)) --jobs $(JOBS)

fidelity: test-build
	status=0; for suite in torch jax tensorflow; do \
	  $(IN_VENV) bench/fidelity/run.py $$suite || status=1; \
	done; $(IN_VENV) bench/fidelity/page.py && exit $$status

FUZZ_SECONDS ?= 600
fuzz: test-build
	@tools/system_packages.sh fuzz
	cmake --preset fuzz
	cmake --build --preset fuzz --parallel $(JOBS)
	mkdir -p build/fuzz/corpus
	$(IN_VENV) PYTHONPATH=python:tests/python python tests/fuzz/make_seeds.py build/fuzz/corpus
	for target in reader executor; do \
	  build/fuzz/tests/fuzz/$${target}_fuzzer build/fuzz/corpus -artifact_prefix=build/fuzz/ \
	    -max_total_time=$(FUZZ_SECONDS) -max_len=65536 -timeout=20 || exit; \
	done

packages: test-build
	cpack --config build/CPackConfig.cmake -B dist
	$(IN_VENV) pip wheel --no-deps --wheel-dir dist .

gpu-bundle:
	@tools/system_packages.sh test
	@[ -x "$(VENV)/bin/pip" ] || python3 -m venv "$(VENV)"
	cmake --preset test -DNANHUNT_CUDA=ON -DNANHUNT_CUDA_ARCHITECTURES="$(GPU_ARCHITECTURES)"
	cmake --build --preset test --parallel $(JOBS) --target nanhunt nanhunt_cuda kernels_test replay_timer
	tools/gpu_bundle.sh build "$(VENV)/bin/pip"

# Elsewhere, and without the checkout on any path, as on the GPU's machine.
gpu-rehearsal: gpu-bundle
	@tools/python_environment.sh "$(VENV)" tests/requirements.txt
	folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT && tar -C "$$folder" -xf build/nanhunt-gpu.tar.xz && \
	  env -u PYTHONPATH "$(VENV)/bin/python" "$$folder/nanhunt-gpu/run.py" --rehearse --results build/rehearsal

clean:
	rm -rf build
