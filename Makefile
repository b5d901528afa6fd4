# Each target sets up what it needs in .venv.
PYTHON ?= python3
SORTS ?= programs changes generation device
NEWEST_TESTS := tests/runtime/device tests/compiler/frontends/torch tests/compiler/jit \
	tests/compiler/test_control_flow.py tests/api/huggingface tests/runtime/test_versions.py
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
BENCH := $(BIN)/python benchmarks
BENCHES := $(addprefix bench-,generation serving four-bits families onnx fits training compiles \
	models pipelines ops overheads)
COMPILES := minilm-128 'minilm-128, warm' resnet-50 llama-2 llama-32

.PHONY: demo test test-newest lint bench publish $(BENCHES) bench-memory soak zoo sweep \
	differential conformance onnx-conformance gpu-code gpu-kit notebooks clean

demo: .venv/dev
	$(BIN)/python examples/sentence_similarity.py

test: .venv/dev
	$(BIN)/pytest --numprocesses 2

test-newest: build/newest/installed
	build/newest/bin/pip freeze | grep '^torch=='
	build/newest/bin/pytest $(or $(ARGS),--numprocesses 2 $(NEWEST_TESTS))

# mypy cannot follow an editable install of this layout, so it reads a built copy.
lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	rm -rf build/lib build/typed
	$(INSTALL) --no-deps --target build/typed .
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml \
		--cache-dir ../../.mypy_cache --package tvmcast

bench: .venv/bench build/llama
	rm -rf build/bench build/bench.json
	$(MAKE) --jobs 1 --keep-going $(BENCHES) ARGS=

publish: .venv/dev
	cp build/bench.json benchmarks/results.json
	$(BIN)/python benchmarks/publish.py

bench-models: .venv/bench
	$(BENCH)/run.py $(ARGS)

bench-generation: .venv/bench
	$(BENCH)/generation.py
	$(BENCH)/generation.py int8 int4 --model Granite-1B-A400M --no-optimize --rounds 3

bench-serving: .venv/bench
	$(BENCH)/conversations.py
	$(BENCH)/conversations.py int4 --model SmolLM2-1.7B --rounds 3
	$(BENCH)/embeddings.py

bench-four-bits: .venv/bench build/llama
	$(BENCH)/four_bits.py $(ARGS)

bench-families: .venv/bench
	$(BENCH)/hybrids.py
	$(BENCH)/vision_language.py --no-optimize --rounds 1

bench-pipelines: .venv/bench
	$(BENCH)/pipelines.py $(ARGS)

bench-ops: .venv/dev
	$(BENCH)/single_ops.py $(ARGS)

bench-onnx: .venv/bench
	$(BENCH)/onnx_files.py $(ARGS)

bench-fits: .venv/bench
	$(BENCH)/fits.py $(ARGS)

bench-training: .venv/bench
	$(BENCH)/finetuning.py
	$(BENCH)/small_training.py
	GLOO_SOCKET_IFNAME=lo $(BIN)/torchrun --nproc-per-node=2 --master-addr=127.0.0.1 benchmarks/scaling.py

bench-compiles: .venv/dev
	$(BENCH)/compile_times.py $(or $(ARGS),$(COMPILES))

bench-overheads: .venv/bench
	$(BENCH)/overheads.py

bench-memory: .venv/dev
	$(BENCH)/compile_memory.py $(ARGS)

soak: .venv/dev
	$(BIN)/python benchmarks/soak.py $(ARGS)

zoo: .venv/dev
	$(if $(ARGS),,rm -rf build/zoo)
	$(BIN)/python tests/support/zoo.py $(ARGS)

sweep: .venv/dev
	TVMCAST_SWEEP=float32,int64,bool,float16,bfloat16 $(BIN)/pytest --numprocesses 2 --timeout 3600

differential: .venv/dev
	set -e; for sort in $(SORTS); do \
		count=$$([ $$sort = programs ] && echo 3000 || echo 1000); \
		printf '%s\n' 0 1 | TVMCAST_VERIFY=1 xargs -P 2 -I {} \
			$(BIN)/python tests/support/differential.py --sort $$sort {} $$count 2; \
	done

notebooks: build/opencl
	PATH="$(abspath $(BIN)):$$PATH" PYTHONPATH=$(abspath $<) python notebooks/refresh.py $(ARGS)

gpu-code: build/cuobjdump
	$(BIN)/python benchmarks/gpu_code.py $(ARGS)
	PYTHONPATH=tests/support $(BIN)/python benchmarks/gpu_token.py

gpu-kit: .venv/dev
	rm -rf build/gpu-kit
	$(BIN)/python benchmarks/gpu_kit.py build/gpu-kit $(ARGS)

conformance: .venv/dev
	$(BIN)/python tests/support/conformance.py $(ARGS)

onnx-conformance: .venv/dev
	$(BIN)/python tests/support/onnx_conformance.py $(ARGS)

# The newest PyTorch that pyproject.toml allows, as a plain install gets it: a CUDA build of 6 GB.
build/newest/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	grep -Ev '^(torch|triton)==' constraints.txt > $(@D)/constraints.txt
	$(@D)/bin/pip install --quiet --disable-pip-version-check --no-compile --upgrade \
		--constraint $(@D)/constraints.txt --editable '.[dev]' torch
	touch $@

# TVM's runtime for the aarch64 test, which runs under qemu-user.
build/aarch64: | .venv/dev
	$(INSTALL) --no-deps --target $@ --platform manylinux_2_28_aarch64 \
		$$($(BIN)/pip freeze | grep '^apache-tvm')

# The example backend, apart from the venv, so that tests can run with it and without.
build/opencl: examples/opencl_backend/tvmcast_opencl.py examples/opencl_backend/pyproject.toml | .venv/dev
	rm -rf $@ $@.source && mkdir -p $@.source && cp $^ $@.source
	$(INSTALL) --no-deps --target $@ ./$@.source pyopencl pytools siphash24 platformdirs
	rm -r $@.source

build/cuobjdump: | .venv/dev
	$(INSTALL) --no-deps --target $@ nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm

# HIP's real library and headers, which the driver layer is checked against. Neither conda-forge nor
# Debian 12 has the headers of ROCm 6, so they come from Triton's AMD backend.
build/hip: | .venv/dev
	micromamba create --quiet --yes --prefix $(abspath $@) --channel conda-forge hip-runtime-amd=6.3.3
	$(INSTALL) --no-deps --no-compile --target build/triton triton
	mv build/triton/triton/backends/amd/include/hip $@/include && rm -r build/triton

# llama.cpp's own tools, for its importance matrix.
build/llama:
	micromamba create --quiet --yes --prefix $(abspath $@) --channel conda-forge 'llama.cpp=*=cpu*'

clean:
	rm -rf .venv build dist *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/dev .venv/bench: .venv/%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[$*]'
	touch $@
