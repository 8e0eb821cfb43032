# A thin front for the CMake presets and the tools of the checks.

CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/nanhunt
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
CONDA ?= micromamba
export CACHE CONDA
VENV = $(CACHE)/venv
# Without cached bytecode, each process that a test starts compiles its framework anew.
IN_VENV = env -u PYTHONDONTWRITEBYTECODE PATH="$(CURDIR)/build:$(VENV)/bin:$$PATH" PYTHONPATH="$(CURDIR)/python" OMP_NUM_THREADS=1
CPP_FILES = $(shell find app lib tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

MARKS = not full
STACKS ?= --quick
GPU_ARCHITECTURES ?= 80;90
PYTEST_OPTIONS = -q -n $(JOBS) -m "$(MARKS)"
PYTEST = $(IN_VENV) pytest $(PYTEST_OPTIONS)
# A sanitizer would exit with status 1, which a test takes for "a failure was found".
SANITIZED = PATH="$(CURDIR)/build/sanitize:$(VENV)/bin:$$PATH" ASAN_OPTIONS=abort_on_error=1 \
  UBSAN_OPTIONS=abort_on_error=1 LSAN_OPTIONS=suppressions="$(CURDIR)/tests/cpp/leaks.txt":print_suppressions=0
SANITIZED_TESTS = $(patsubst %,tests/engine/test_%.py,command_bad_files checkpoint_files run_log stored_traces \
  reduce audit diff formats)

.PHONY: configure build demo check test test-full test-versions test-build frameworks lint lint-files
.PHONY: test-cpp test-sanitized test-engine test-torch test-tensorflow test-jax test-conduct test-packaging
.PHONY: format cause-traces accuracy spikes stacks fidelity fuzz packages wheel gpu-bundle gpu-rehearsal clean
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

check: lint test-cpp test-sanitized test-engine

test: check test-torch test-tensorflow test-jax test-conduct test-packaging

test-full: MARKS = full or not full
test-full: test lint-files accuracy spikes stacks fidelity

test-versions: test-build
	$(IN_VENV) tools/test_versions.py $(VERSIONS) --cache "$(CACHE)/versions" --conda "$(CONDA)" \
	  --pytest $(PYTEST_OPTIONS)

test-build:
	@tools/system_packages.sh test
	@tools/python_environment.sh "$(VENV)" tests/requirements.txt
	cmake --preset test
	cmake --build --preset test --parallel $(JOBS)

frameworks: test-build
	@tools/python_environment.sh "$(VENV)" tests/frameworks.txt

test-cpp: test-build
	ctest --preset test --parallel $(JOBS)

test-sanitized: test-build
	cmake --preset sanitize
	cmake --build --preset sanitize --parallel $(JOBS)
	ctest --preset sanitize --parallel $(JOBS)
	$(IN_VENV) $(SANITIZED) pytest $(PYTEST_OPTIONS) $(SANITIZED_TESTS)

test-engine: test-build
	$(PYTEST) tests/engine tests/causes

# Each framework gets processes of its own, as it does in a user's program.
test-torch: frameworks
	$(PYTEST) tests/torch tests/trainers
	$(PYTEST) tests/ranks

test-tensorflow test-jax test-packaging: test-%: frameworks
	$(PYTEST) tests/$*

test-conduct: frameworks
	$(PYTEST) --dist loadgroup tests/conduct

lint: test-build
	@clang-format --dry-run --Werror $(CPP_FILES)
	$(IN_VENV) ruff format --check .
	$(IN_VENV) ruff check .
	$(IN_VENV) lint-imports --no-cache --no-logo
	$(IN_VENV) mypy --cache-dir "$(CACHE)/mypy"
	$(IN_VENV) tools/tidy.py build "$(CACHE)/tidy" --jobs $(JOBS)

# A folder's one unit hides a missing include, and some checks look only at a unit's own file.
lint-files: test-build
	cmake --preset test -B build/files -DCMAKE_UNITY_BUILD=OFF
	$(IN_VENV) tools/tidy.py build/files "$(CACHE)/tidy" --jobs $(JOBS)

format: test-build
	@clang-format -i $(CPP_FILES)
	$(IN_VENV) ruff format .

cause-traces: frameworks
	$(IN_VENV) PYTHONPATH=python:tests/support:tests/torch tools/record_cause_traces.py

accuracy: frameworks
	$(IN_VENV) bench/accuracy/score.py $(dir $(wildcard bench/accuracy/*/truth.json)) --jobs $(JOBS) \
	  --patches --need solved=1 root=0.9 cures=0.4 honest=1 harmless=1 trap=1 quiet=1

spikes: frameworks
	$(IN_VENV) bench/spikes/score.py bench/spikes/programs --jobs $(JOBS)

stacks: frameworks
	@tools/python_environment.sh "$(VENV)" bench/stacks/libraries.txt
	$(IN_VENV) bench/stacks/score.py bench/stacks/programs $(STACKS)

fidelity: frameworks
	status=0; for suite in torch jax tensorflow; do \
	  $(IN_VENV) bench/fidelity/run.py $$suite || status=1; \
	done; $(IN_VENV) bench/fidelity/page.py && exit $$status

FUZZ_SECONDS ?= 600
fuzz: frameworks
	@tools/system_packages.sh fuzz
	cmake --preset fuzz
	cmake --build --preset fuzz --parallel $(JOBS)
	mkdir -p build/fuzz/corpus
	$(IN_VENV) PYTHONPATH=python:tests/support:tests/torch python tests/fuzz/make_seeds.py build/fuzz/corpus
	for target in reader executor; do \
	  build/fuzz/tests/fuzz/$${target}_fuzzer build/fuzz/corpus -artifact_prefix=build/fuzz/ \
	    -max_total_time=$(FUZZ_SECONDS) -max_len=65536 -timeout=20 || exit; \
	done
	$(IN_VENV) PYTHONPATH=python:tests/support python tests/fuzz/make_checkpoint_seeds.py build/fuzz/checkpoints
	build/fuzz/tests/fuzz/checkpoint_fuzzer build/fuzz/checkpoints -artifact_prefix=build/fuzz/ \
	  -max_total_time=$(FUZZ_SECONDS) -max_len=4096 -timeout=20

packages: test-build wheel
	cpack --config build/CPackConfig.cmake -B dist

wheel:
	@tools/system_packages.sh
	tools/build_wheel.sh dist "$(CACHE)/manylinux" "$(CONDA)"

gpu-bundle:
	@tools/system_packages.sh test
	@[ -x "$(VENV)/bin/pip" ] || python3 -m venv "$(VENV)"
	cmake --preset test -DNANHUNT_CUDA=ON -DNANHUNT_CUDA_ARCHITECTURES="$(GPU_ARCHITECTURES)"
	cmake --build --preset test --parallel $(JOBS) --target nanhunt nanhunt_cuda kernels_test replay_timer
	tools/gpu_bundle.sh build "$(VENV)/bin/pip"

# Elsewhere, and without the checkout on any path, as on the GPU's machine.
gpu-rehearsal: gpu-bundle
	@tools/python_environment.sh "$(VENV)" tests/requirements.txt
	@tools/python_environment.sh "$(VENV)" tests/frameworks.txt
	folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT && tar -C "$$folder" -xf build/nanhunt-gpu.tar.xz && \
	  env -u PYTHONPATH "$(VENV)/bin/python" "$$folder/nanhunt-gpu/run.py" --rehearse --results build/rehearsal

clean:
	rm -rf build
