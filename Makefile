PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt
KERNELS := setup.py $(shell find service -name '*.cpp' -o -name '*.h')
GPU_RUNTIME := $(shell sed -n 's/^onnxruntime==//p' constraints.txt)

# The tests run the real Triton server and the real GPU build of ONNX Runtime where they have wheels.
ifeq ($(shell uname -sm),Linux x86_64)
NVIDIA_WHEELS := .venv-triton/.installed $(VENV)/onnxruntime-gpu
endif

.PHONY: serve test-environment test test-gpu lint docs bench bench-gpu load soak check-install check-deploy check-clients constraints

# Export the models in the plan, then serve them. Flags go in ARGS, or in BERTH_* variables.
serve: $(VENV)/.serve
	$(BIN)/berth export --plan model_repo/models.toml
	$(BIN)/berth serve $(ARGS)

test-environment: $(VENV)/.dev .venv-transformers4/.installed .venv-gliner/.installed $(NVIDIA_WHEELS)

# Huge pages spare the page faults of exporting and loading real models.
test: test-environment
	GLIBC_TUNABLES=glibc.malloc.hugetlb=1 \
		$(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile --no-loadscope-reorder $(ARGS)

# On a machine with an NVIDIA GPU. onnxruntime-gpu replaces onnxruntime, so it has its own environment.
test-gpu:
	$(MAKE) VENV=.venv-gpu .venv-gpu/.gpu
	TRITON_INTERPRET=0 .venv-gpu/bin/pytest -m gpu -rs $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	find service tests load_tests -name '*.cpp' -o -name '*.h' | xargs $(BIN)/clang-format --dry-run --Werror

# Write docs/commands.md, docs/routes.md and docs/metrics.md from the code.
docs: $(VENV)/.serve
	$(BIN)/python -m docs.generate

# Berth against its peers. Allow 90 minutes on two cores, on an otherwise idle machine.
# `make .venv-infinity/.installed` first adds Infinity to them.
bench: $(VENV)/.bench
	$(BIN)/python -m load_tests.bench $(ARGS)

# On a machine with an NVIDIA GPU, in a Python that has torch. It installs and downloads nothing.
bench-gpu:
	PYTHONPATH=service$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m load_tests.gpu $(ARGS)

# Half a minute of locust against a server of its own, on loopback.
load: $(VENV)/.bench
	$(BIN)/berth export --plan model_repo/models.toml
	$(BIN)/python -m load_tests.run_locust $(ARGS)

# Overload and faults against a server of its own, on loopback. It takes about 20 minutes.
soak: $(VENV)/.bench
	$(BIN)/python -m load_tests.soak $(ARGS)

# As a user installs: with no constraints, and the pip that Python came with.
check-install:
	$(PYTHON) -m venv --clear .venv-unpinned
	timeout 180 .venv-unpinned/bin/pip install --dry-run --quiet .

# The image, the compose file, the chart and the alerts. docs/status.md lists what it needs.
check-deploy: $(VENV)/.dev
	$(BIN)/pytest -m deploy tests/deploy $(ARGS)

# The real LangChain, LlamaIndex, Haystack and LiteLLM, against a server on loopback.
check-clients: $(VENV)/.dev .venv-frameworks/.installed
	$(BIN)/pytest -m frameworks tests/frameworks $(ARGS)

# Pin what is installed. Local builds such as torch's +cpu pin as their release.
constraints:
	$(BIN)/python -m pip list --format=freeze --exclude berth-server --exclude pip \
		| sed 's/+.*//' > constraints.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Berth needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/.serve: pyproject.toml constraints.txt $(KERNELS) | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt $(KERNELS) | $(BIN)/python
	BERTH_REQUIRE_KERNELS=1 $(INSTALL) --editable '.[dev,torch,openvino,otel]'
	touch $@ $(VENV)/.serve

$(VENV)/.bench: $(VENV)/.dev
	$(INSTALL) --editable '.[bench]'
	touch $@

$(VENV)/.gpu: $(VENV)/.dev
	$(BIN)/python -m pip uninstall --yes onnxruntime onnxruntime-gpu
	$(INSTALL) 'onnxruntime-gpu[cuda,cudnn]==$(GPU_RUNTIME)' 'polygraphy~=0.53.6' 'tensorrt~=10.14.1.48'
	touch $@

$(VENV)/onnxruntime-gpu: constraints.txt | $(BIN)/python
	$(INSTALL) --no-deps --upgrade --target $@ onnxruntime-gpu==$(GPU_RUNTIME)
	touch $@

# NVIDIA's wheel of the Triton server needs numpy 1.
.venv-triton/.installed:
	$(PYTHON) -m venv .venv-triton
	.venv-triton/bin/pip install nvidia-pytriton==0.7.0 'numpy<2' onnxruntime==$(GPU_RUNTIME)
	touch $@

# Most checkpoints were trained with transformers 4, so the tests ask it for their ids.
.venv-transformers4/.installed:
	$(PYTHON) -m venv .venv-transformers4
	.venv-transformers4/bin/pip install transformers==4.57.6 sentencepiece protobuf
	touch $@

# The gliner package needs an older transformers than Berth does. The benchmark serves it from here.
.venv-gliner/.installed:
	$(PYTHON) -m venv .venv-gliner
	.venv-gliner/bin/pip install $$(grep -E '^(torch|onnx|onnxruntime|fastapi|uvicorn|uvloop|httptools)==' constraints.txt) gliner==0.2.29
	touch $@

# Debian's Python for 64-bit Arm, in which QEMU runs the kernels' tests. apt keeps its state here.
ARM_APT = apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures::=arm64 -o Debug::NoLocking=1 \
	-o Dir::State=$(CURDIR)/.venv-arm/apt -o Dir::State::status=/dev/null -o Dir::Cache=$(CURDIR)/.venv-arm/apt
.venv-arm/.installed: | $(BIN)/python
	mkdir -p .venv-arm/apt/lists/partial .venv-arm/apt/archives/partial
	$(ARM_APT) update
	$(ARM_APT) install --download-only --no-install-recommends python3 libpython3-dev libstdc++6
	for package in .venv-arm/apt/archives/*.deb; do dpkg-deb --extract $$package .venv-arm/root; done
	$(INSTALL) --only-binary :all: --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
		--python-version $$(readlink .venv-arm/root/usr/bin/python3 | tr -d a-z) --target .venv-arm/site \
		hypothesis ml-dtypes numpy pydantic pytest scipy
	touch $@

# The frameworks need a hundred packages, which Berth's own environment should not follow.
.venv-frameworks/.installed: tests/frameworks/requirements.txt
	$(PYTHON) -m venv --clear .venv-frameworks
	.venv-frameworks/bin/pip install --no-compile --no-deps --requirement $<
	touch $@

# Infinity needs older releases of numpy and transformers than Berth does.
.venv-infinity/.installed:
	$(PYTHON) -m venv .venv-infinity
	.venv-infinity/bin/pip install $$(grep '^torch==' constraints.txt) 'infinity-emb[torch,server,optimum]==0.0.78'
	touch $@
