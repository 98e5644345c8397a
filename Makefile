# Given Python and a C++ compiler, every target sets up what it needs in .venv and build.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell nproc)
WHEEL_PYTHONS ?= python3.10 python3.11 python3.12 python3.13 python3.14

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

CPP_FILES := $(shell find cmake csrc tests -name '*.cpp' -o -name '*.h')
BUILD_INPUTS := $(filter-out tests/%,$(CPP_FILES)) $(shell find csrc cmake -name '*.txt' -o -name '*.cmake' -o -name '*.yaml') \
	$(wildcard tools/codegen/*.py) CMakeLists.txt pyproject.toml
TOOLS := $(VENV)/.tools
PACKAGE := $(VENV)/.package
DOCS_TOOLS := $(VENV)/.docs
# Many tests wait for a deadline, so even two cores have room for three files at a time.
PYTEST := $(BIN)/pytest --numprocesses=3 --dist=loadfile
QUICK := -m 'not slow and not long'

.PHONY: demo build prometheus etcd test test-slow test-cann test-long test-beside test-witness frameworks cann-double test-driver test-sanitizers test-threads test-aarch64 lint format docs wheels bench clean

demo: $(PACKAGE)
	$(BIN)/torchrun --nproc_per_node=8 --master-addr=127.0.0.1 examples/train_fsdp2.py

build: $(PACKAGE)

# Without these the tests that need them are skipped, except in CI.
prometheus:
	@tests/get_from_debian.sh build/prometheus prometheus:prometheus promtool:promtool \
		|| echo "Could not get Prometheus from apt."

etcd:
	@tests/get_from_debian.sh build/etcd etcd:etcd-server || echo "Could not get etcd from apt."

test: $(PACKAGE) prometheus etcd test-driver
	$(PYTEST) $(or $(PYTEST_ARGS),$(QUICK))

test-slow: $(PACKAGE) $(DOCS_TOOLS) prometheus etcd cann-double
	$(PYTEST) -m 'slow and not long'

# The tests that are marked for both drivers, on the double.
test-cann: $(PACKAGE) prometheus etcd cann-double
	TEST_DRIVER=cann $(PYTEST) $(PYTEST_ARGS)

cann-double: $(TOOLS)
	$(BIN)/cmake -S tests/cann_double -B build/cann_double -G Ninja -DPython_EXECUTABLE=$(BIN)/python
	$(BIN)/cmake --build build/cann_double -j $(JOBS)

test-long: $(PACKAGE) etcd
	$(BIN)/pytest -m long $(PYTEST_ARGS)

# The watchdog by itself, beside other releases of torch and Huawei's package. It downloads them.
test-beside: $(PACKAGE) cann-double
	$(BIN)/pytest -m long tests/watchdog/test_distribution.py $(PYTEST_ARGS)

# Our cann driver and Huawei's package make the same calls on the double. It downloads that package.
test-witness: $(PACKAGE) cann-double
	$(BIN)/pytest -m long tests/vendor/test_witness.py tests/vendor/test_autocast.py $(PYTEST_ARGS)

# Other people's training frameworks, each in an environment of its own. It downloads them.
frameworks: $(PACKAGE)
	$(BIN)/pytest -m long tests/frameworks $(PYTEST_ARGS)

# Builds the driver's own tests in build/$(1) with the CMake options $(2), and runs them under $(3).
define driver_tests
	$(BIN)/cmake -S tests/driver -B build/$(1) -G Ninja -DCMAKE_BUILD_TYPE=Release $(2)
	$(BIN)/cmake --build build/$(1) -j $(JOBS)
	TORCH_NPU_DRIVER=host $(3) build/$(1)/driver_tests
endef

ON_THE_DOUBLE = TORCH_NPU_DRIVER=cann ASCEND_HOME_PATH=$(abspath build/cann_double/cann)

test-driver: cann-double
	$(call driver_tests,driver)
	$(ON_THE_DOUBLE) build/driver/driver_tests

# Without address randomisation, which older sanitizers cannot cope with on newer kernels.
test-sanitizers: $(TOOLS)
	$(BIN)/cmake -S tests/cann_double -B build/cann_double_thread -G Ninja -DCMAKE_CXX_FLAGS='-g -fsanitize=thread' \
		-DPython_EXECUTABLE=$(BIN)/python -DCANN_DOUBLE_MEANINGS=OFF
	$(BIN)/cmake --build build/cann_double_thread -j $(JOBS) --target all double_tests
	setarch -R build/cann_double_thread/double_tests
	$(call driver_tests,thread,-DCMAKE_CXX_FLAGS='-g -fsanitize=thread',setarch -R)
	TORCH_NPU_DRIVER=cann ASCEND_HOME_PATH=$(abspath build/cann_double_thread/cann) \
		TSAN_OPTIONS=suppressions=tests/thread_sanitizer.supp setarch -R build/thread/driver_tests
	$(call driver_tests,address,-DCMAKE_CXX_FLAGS='-g -fsanitize=address -fsanitize=undefined -fno-sanitize-recover=all',setarch -R)

# Tests of the device and of hccl, on a libtorch_npu.so that is built with ThreadSanitizer. It must
# call its own copies of inline functions, since torch's are not instrumented.
test-threads: $(PACKAGE)
	$(BIN)/cmake -S . -B build/thread_package -G Ninja -DCMAKE_BUILD_TYPE=Release \
		-DPython_EXECUTABLE=$(BIN)/python -DCMAKE_CXX_FLAGS='-g1 -fsanitize=thread' \
		-DCMAKE_SHARED_LINKER_FLAGS=-Wl,-Bsymbolic-functions
	$(BIN)/cmake --build build/thread_package -j $(JOBS) --target torch_npu
	$(BIN)/python tests/under_thread_sanitizer.py build/thread_package

# Needs Debian's g++-aarch64-linux-gnu and qemu-user.
test-aarch64: $(TOOLS)
	$(call driver_tests,aarch64,-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++,qemu-aarch64 -L /usr/aarch64-linux-gnu)

lint: $(TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=launcher:watchdog $(BIN)/lint-imports --no-logo
	$(BIN)/python tools/check_includes.py csrc
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)

format: $(TOOLS)
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP_FILES)
	cd tools && $(BIN)/python -m codegen docs ../docs/reference/cann-operator-list.md

# The site, in build/site. A broken link or anchor fails it.
docs: $(DOCS_TOOLS)
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

wheels:
	for python in $(WHEEL_PYTHONS); do tools/build_wheel.sh $$python || exit; done

# Needs Open MPI (Debian's openmpi-bin and libopenmpi-dev).
bench: $(PACKAGE) etcd
	$(BIN)/pip install --quiet mpi4py matplotlib
	$(BIN)/python -m benchmarks.distributed.collectives --plot docs/reference/collectives.svg
	$(BIN)/python -m benchmarks.distributed.fsdp2_step
	$(BIN)/python -m benchmarks.distributed.fsdp2_memory
	$(BIN)/python -m benchmarks.distributed.saving
	$(BIN)/python -m benchmarks.distributed.group_formation
	$(BIN)/python -m benchmarks.npu.memory_reuse
	$(BIN)/python -m benchmarks.npu.growing_sequences
	$(BIN)/python -m benchmarks.npu.device_step
	$(BIN)/python -m benchmarks.npu.sanitizer_cost
	$(BIN)/python -m benchmarks.npu.graph_replay
	$(BIN)/python -m benchmarks.npu.compiled_chain
	$(BIN)/python -m benchmarks.ops.fused_operators
	$(BIN)/python -m benchmarks.ops.cann_launches
	$(BIN)/python -m benchmarks.watchdog.drills
	$(BIN)/python -m benchmarks.watchdog.soak
	$(BIN)/python -m benchmarks.watchdog.cost
	$(BIN)/python -m benchmarks.watchdog.scale
	$(BIN)/python -m benchmarks.health.preflight_accuracy
	$(BIN)/python -m benchmarks.health.preflight_time
	$(BIN)/python -m benchmarks.launcher.restart
	$(BIN)/python -m benchmarks.launcher.restart --fault node
	$(BIN)/python -m benchmarks.launcher.restart --fault silent-node
	$(BIN)/python -m benchmarks.launcher.faults
	$(BIN)/python -m benchmarks.launcher.soak
	$(BIN)/python -m benchmarks.launcher.scale
	$(BIN)/python -m benchmarks.profiler.cost
	$(BIN)/python -m benchmarks.startup
	$(BIN)/python -m benchmarks.build

clean:
	rm -rf build $(VENV)

$(TOOLS): requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@

$(DOCS_TOOLS): $(TOOLS) requirements-docs.txt
	$(BIN)/pip install --quiet -r requirements-docs.txt
	touch $@

$(PACKAGE): $(TOOLS) $(BUILD_INPUTS)
	@echo "Building torch_npu. The first build takes a few minutes."
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(BIN)/pip install --quiet --no-build-isolation --no-deps --editable . \
		--config-settings=build-dir=build/python \
		--config-settings=cmake.define.CMAKE_COMPILE_WARNING_AS_ERROR=ON
	touch $@
