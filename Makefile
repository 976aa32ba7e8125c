PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
INSTALLED := .venv/.installed
WITH_TOOLS := .venv/.with-tools
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
NEWEST := .venv/newest
DEVICES := .venv/devices
# Two workers whose threads spin while they wait for each other's cores can be twenty times slower.
ONE_THREAD := OMP_NUM_THREADS=1
PYTEST := $(ONE_THREAD) $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-all test-newest test-devices lint benchmarks chromium llama.cpp

demo: $(INSTALLED)
	$(BIN)/tracediff record --force -o traces/torch --model $(MODEL) --backend torch
	$(BIN)/tracediff record --force -o traces/mlx --model $(MODEL) --backend mlx
	$(BIN)/tracediff compare traces/torch traces/mlx
	@printf '\nNow the same port, with a wrong RoPE base in one of its 30 layers:\n\n'
	$(BIN)/tracediff record --force -o traces/mlx-bug examples/wrong_rope_base.py
	$(BIN)/tracediff compare traces/torch traces/mlx-bug; test $$? -eq 1

test: $(WITH_TOOLS)
	$(PYTEST) -m "not slow"

test-all: test chromium llama.cpp
	$(PYTEST) -m slow

test-newest:
	.ci/install-newest $(NEWEST)
	$(ONE_THREAD) $(NEWEST)/bin/python -m pytest --numprocesses 2 --dist loadfile \
		tests/recorders tests/kernels tests/trace/test_dump_folders.py

# torch-xla needs its own PyTorch, which brings Triton and some gigabytes of CUDA libraries.
test-devices:
	$(PYTHON) -m venv $(DEVICES)
	$(DEVICES)/bin/pip install --quiet --editable . torch==2.9.0 torch_xla==2.9.0 pytest
	PJRT_DEVICE=CPU $(DEVICES)/bin/pytest tests/own_environment

lint: $(WITH_TOOLS)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: $(WITH_TOOLS) chromium
	$(INSTALL) '.[benchmarks]'
	$(BIN)/python -m benchmarks.alignment
	$(BIN)/python -m benchmarks.faults
	$(BIN)/python -m benchmarks.mutants
	$(ONE_THREAD) $(BIN)/python -m benchmarks.kernels
	$(BIN)/python -m benchmarks.unseen
	$(ONE_THREAD) $(BIN)/python -m benchmarks.zoo
	$(BIN)/python -m benchmarks.soundness
	$(BIN)/python -m benchmarks.replay
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.page

# For the tests of the HTML report. Without one on the PATH: Debian's package, or else Playwright's.
chromium: $(WITH_TOOLS)
	@command -v chromium || command -v chromium-browser || command -v google-chrome || \
	if command -v apt-get; then \
		$(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq --no-install-recommends chromium; \
	else $(BIN)/playwright install chromium; fi

# For the tests of `record --exec`. Without one on the PATH: conda-forge's build.
llama.cpp: $(INSTALLED)
	@command -v llama-completion || test -x .venv/llama.cpp/bin/llama-completion || \
	micromamba create --quiet --yes --prefix "$(CURDIR)/.venv/llama.cpp" --channel conda-forge llama.cpp

$(INSTALLED): pyproject.toml constraints.txt setup.py $(wildcard tracediff/measure/csrc/* recorders/*/*.c)
	$(PYTHON) -m venv .venv
	$(INSTALL) '.[torch,mlx,hf]'
	touch $@

$(WITH_TOOLS): $(INSTALLED)
	CMAKE_ARGS=-DLLAVA_BUILD=OFF $(INSTALL) '.[torch,mlx,jax,keras,onnx,gguf,llama-cpp,hf,remote,dask,dev]'
	touch $@
