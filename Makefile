# Each target installs what it needs into this folder. It takes make and Python 3 with venv;
# `test-llama-cpp` also takes a C++ compiler, `lint` npm, and `test-phones` Debian's
# qemu-user-static and g++-aarch64-linux-gnu.

PYTHON ?= python3
UV := .tools/bin/uv
INSTALL := $(UV) pip install --quiet --compile-bytecode
VENDOR := src/numgap/render/page/assets/vendor
LLAMA_CPP_OPTIONS := -DLLAVA_BUILD=OFF -DLLAMA_BUILD_COMMON=OFF -DLLAMA_BUILD_TOOLS=OFF \
	-DCMAKE_BUILD_TYPE=None -DCMAKE_C_FLAGS=-O2 -DCMAKE_CXX_FLAGS=-O1
export NUMGAP_ARM_EXECUTORCH := $(CURDIR)/.venv/aarch64
# A file's tests share builds, so each file stays in one of the two processes.
PYTEST := pytest -n 2 --dist loadfile
BENCHMARKS := pretrained.py location reports ports against.py gradients sweep \
	'sweep qnn qnn-int8 qnn-16a8w' 'sweep cortex-a76 cortex-a76-int8 cortex-a76-int8-dynamic' \
	'pretrained.py qnn cortex-a76' 'phones qnn' cost.py memory.py scaling.py inspector.py \
	targets.py coreml_interpreter.py repair.py stay_quantized report.py hub.py data.py \
	prebuilt.py tensor_stats.py training.py training_failures
LITERT_BENCHMARKS := 'sweep litert litert-int8 litert-int8-dynamic' 'pretrained.py litert' \
	'phones litert'

.PHONY: demo test lint check-install benchmarks
.PHONY: test-pretrained test-executorch-1.4 test-llama-cpp test-phones

demo: .venv/installed
	.venv/bin/numgap demo

# Without any Chromium, the page's tests are skipped and say so.
test: .venv/installed
	@command -v chromium >/dev/null || .venv/bin/playwright install --only-shell chromium || true
	@# Where Python may not write bytecode, each new process would compile numgap again.
	.venv/bin/python -m compileall -q src
	OMP_NUM_THREADS=1 .venv/bin/$(PYTEST) -m 'not pretrained'

test-pretrained: .venv/installed
	OMP_NUM_THREADS=1 .venv/bin/$(PYTEST) -m pretrained

lint: .venv/installed node_modules/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	node_modules/.bin/tsc --project .
	node_modules/.bin/biome ci --error-on-warnings
	cmp node_modules/@dagrejs/dagre/dist/dagre.min.js $(VENDOR)/dagre.min.js

test-executorch-1.4: .venv-executorch-1.4/installed
	OMP_NUM_THREADS=1 .venv-executorch-1.4/bin/$(PYTEST) tests/runtime/test_cases.py \
		tests/runtime/test_observation.py tests/runtime/test_own_flows.py \
		tests/runtime/test_fix_cases.py tests/runtime/test_repro.py \
		tests/runtime/test_prebuilt.py tests/runtime/test_device_round_trip.py \
		tests/runtime/test_delegation.py::test_each_node_has_its_own_reason_and_line \
		tests/training/test_compile.py tests/training/test_tensors.py

test-llama-cpp: .venv/llama-cpp
	.venv/bin/pytest tests/llama_cpp_files

test-phones: .venv/phones .venv-executorch-1.4/litert
	OMP_NUM_THREADS=1 .venv/bin/$(PYTEST) tests/phones/test_qualcomm.py tests/phones/test_arm.py
	.venv-executorch-1.4/bin/pytest tests/phones/test_litert.py

check-install: | $(UV)
	.ci/check-install

# A script that misses its goal exits with 1, which must not keep the others from running.
benchmarks: .venv/llama-cpp .venv/phones .venv-executorch-1.4/litert
	@measure() { echo "$$*"; "$$@" || failed="$$failed\n  $$*"; }; failed=; \
	for b in $(BENCHMARKS); do measure .venv/bin/python benchmarks/$$b; done; \
	for b in $(LITERT_BENCHMARKS); do measure .venv-executorch-1.4/bin/python benchmarks/$$b; done; \
	test -z "$$failed" || { printf "These failed or missed a goal:%b\n" "$$failed"; exit 1; }

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet --disable-pip-version-check uv

node_modules/installed: package.json
	npm install --silent --no-package-lock
	touch $@

.venv/installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python '>=3.11,<3.14' .venv
	$(INSTALL) --python .venv --editable '.[all]' executorch==1.6.0 'torch==2.15.*' \
		--group test --group pretrained --group trainers --group lint
	touch $@

# It compiles llama.cpp. Without its tools, and with fewer optimizations, that takes half as long.
.venv/llama-cpp: .venv/installed
	CMAKE_ARGS='$(LLAMA_CPP_OPTIONS)' $(INSTALL) --python .venv --editable '.[llama-cpp]'
	touch $@

.venv/phones: .venv/installed
	$(INSTALL) --python .venv --editable '.[qnn]' executorch==1.6.0
	$(UV) pip install --quiet --python .venv --no-deps --python-platform aarch64-manylinux_2_28 \
		--target "$$NUMGAP_ARM_EXECUTORCH" executorch==1.6.0
	touch $@

# LiteRT's converter takes no torch above 2.14.
.venv-executorch-1.4/litert: .venv-executorch-1.4/installed
	$(INSTALL) --python $(@D) --editable '.[litert]' 'torch==2.13.*' --group pretrained
	touch $@

.venv-executorch-1.4/installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python '>=3.11,<3.14' $(@D)
	$(INSTALL) --python $(@D) --editable '.[all]' executorch==1.4.1 'torch==2.13.*' --group test
	touch $@
