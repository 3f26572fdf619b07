# The CPU targets set up their own environment in .venv. The gpu- targets install nothing: they run
# the checkout with $(PYTHON), which must have the dependencies (`pip install ".[dev]"` brings them).
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
OLDEST := .venv/oldest
# The Triton that $(TORCH) brings to a machine with a GPU.
DEMO_TRITON := 3.7.1
PINNED := .venv/triton-$(DEMO_TRITON)
CHECKOUT := PYTHONPATH=$(CURDIR):$(CURDIR)/kernels$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON)
# Newer releases of huggingface_hub register a pytest plugin that the older one lacks.
OLD_PYTEST := PYTHONPATH=$(CURDIR)/$(OLDEST) $(BIN)/pytest -q -p no:huggingface_hub
SIDE_BY_SIDE := -n auto --maxprocesses 8 --dist worksteal
override TOY := $(filter-out 0,$(TOY))
ifneq ($(TOY),)
export BENCH_RESULTS ?= build/bench
endif

.PHONY: demo test test-slow test-builds test-peer test-oldest test-pinned lint bench-toy bench bench-cpu gpu-test gpu-bench gpu-tune

.venv/.base: pyproject.toml $(wildcard setup.py kernels/poebridge_kernels/cpu/src/*)
	@$(PYTHON) -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else "This needs Python 3.11 or later, but $(PYTHON) is %d.%d. Name a newer one, as in: make $(MAKECMDGOALS) PYTHON=python3.12" % sys.version_info[:2])'
	@echo "Installing into .venv; this takes a few minutes, once."
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" --editable .
	touch $@

.venv/.dev: .venv/.base
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@

# The oldest supported releases, laid over the environment through PYTHONPATH.
$(OLDEST)/.done: .venv/.dev
	rm -rf $(OLDEST)
	$(BIN)/pip install --quiet --target $(OLDEST) transformers==5.17.0 triton==3.6.0 "numpy==$$($(BIN)/python -c 'import numpy; print(numpy.__version__)')"
	touch $@

$(PINNED)/.done: | .venv/.dev
	rm -rf $(PINNED)
	$(BIN)/pip install --quiet --no-deps --target $(PINNED) triton==$(DEMO_TRITON)
	touch $@

demo: .venv/.base
	@$(BIN)/python -W ignore -c 'from poebridge_fast import devices; cause = devices.why_no_gpu(); print("== Device:", devices.choose(), *["(the GPU is unused: %s)" % cause] if cause else [])'
	@$(BIN)/python -m bench.demo

test: .venv/.dev
	$(BIN)/pytest -q $(SIDE_BY_SIDE) -m "not slow and not builds and not peer"

test-slow: .venv/.dev
	$(BIN)/pytest -q $(SIDE_BY_SIDE) -m slow

# The native kernels under the address sanitiser, with AMX and any missing AVX-512 emulated, and for Arm under
# qemu. A build whose tools are missing is skipped. On Debian they are libsimde-dev, gcc-aarch64-linux-gnu and qemu-user.
test-builds: .venv/.dev
	$(BIN)/pytest -q -m builds tests/native

# GGUF files from llama.cpp's own converter and quantiser, with real weights too. It builds llama.cpp with cmake,
# once, in about ten minutes.
test-peer: .venv/.dev
	$(BIN)/pip install --quiet sentencepiece  # for llama.cpp's converter
	$(BIN)/pytest -q -m peer tests/gguf_files

# Triton 3.6's interpreter does not work with current numpy, so its kernels are only compiled here, for sm_90.
# The tests that are left out check arithmetic, in which transformers has no part.
test-oldest: $(OLDEST)/.done
	$(OLD_PYTEST) $(SIDE_BY_SIDE) -m "not slow and not kernels and not builds and not peer" \
		$(addprefix --ignore=tests/,native backends engine/test_distributions.py test_ops.py test_tree_ops.py test_toy.py)
	$(OLD_PYTEST) $(SIDE_BY_SIDE) tests/backends/test_compile.py -k wgmma

# Each release of Triton allots registers in its own way, so spills are sought under the one that users get.
test-pinned: $(PINNED)/.done
	PYTHONPATH=$(CURDIR)/$(PINNED) $(BIN)/pytest -q $(SIDE_BY_SIDE) tests/backends/test_compile.py -k no_spills

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench-toy: export BENCH_RESULTS := build/bench
bench-toy: .venv/.dev
	rm -rf $(BENCH_RESULTS)
	$(MAKE) gpu-bench TOY=1 PYTHON=$(BIN)/python
	TRITON_INTERPRET=1 $(MAKE) gpu-tune TOY=1 PYTHON=$(BIN)/python
	$(BIN)/python -m bench.rounds --toy --draft tests/data/mini-pair/draft --target tests/data/mini-pair/target
	$(BIN)/python -m bench.rows toy $(BENCH_RESULTS)/rows.json --limit 1
	$(BIN)/python -m bench.block $(BENCH_RESULTS)/block.json --limit 1
	$(BIN)/python -m bench.dspark $(BENCH_RESULTS)/dspark.json --limit 1
	$(BIN)/python -m bench.fp8 $(BENCH_RESULTS)/fp8.json --limit 1 --toy
	$(BIN)/python -m bench.soak $(BENCH_RESULTS)/soak.json --requests 100
	$(BIN)/python -m bench.report

bench: .venv/.dev
	$(BIN)/pytest -q bench
	$(BIN)/python -m bench.memory
	$(BIN)/python -m bench.counts
	$(BIN)/python -m bench.report

# It builds llama.cpp with cmake, and takes about four hours on two cores, with 70 GB of disk. Run nothing beside it.
bench-cpu: .venv/.dev
	$(BIN)/pip install --quiet sentencepiece  # for llama.cpp's converter
	$(BIN)/python -m bench.cpu.speed docs/results/cpu-speed.json
	$(BIN)/python -m bench.cpu.speed docs/results/cpu-speed-gguf.json --formats Q4_K_M
	$(BIN)/python -m bench.cpu.rows docs/results/cpu-rows.json
	POEBRIDGE_CPU=avx2 $(BIN)/python -m bench.cpu.speed docs/results/cpu-speed-avx2.json --quick
	POEBRIDGE_CPU=avx2 $(BIN)/python -m bench.cpu.rows docs/results/cpu-rows-avx2.json
	$(BIN)/python -m bench.cpu.families docs/results/cpu-families.json
	$(BIN)/python -m bench.cpu.formats docs/results/cpu-formats.json
	POEBRIDGE_CPU=avx2 $(BIN)/python -m bench.cpu.formats docs/results/cpu-formats-avx2.json
	$(BIN)/python -m bench.cpu.saved docs/results/cpu-saved.json
	$(BIN)/python -m bench.cpu.poor_drafter docs/results/cpu-poor-drafter.json
	$(BIN)/python -m bench.cpu.serving docs/results/cpu-serving.json
	$(BIN)/python -m bench.cpu.agent docs/results/cpu-agent.json
	$(BIN)/python -m bench.soak docs/results/soak.json
	$(BIN)/python -m bench.cpu.lookup docs/results/cpu-lookup.json
	$(BIN)/python -m bench.demo docs/results/demo.json

gpu-test:
	$(CHECKOUT) -c "import torch; assert torch.cuda.is_available(), 'gpu-test needs a CUDA device'"
	HF_HUB_OFFLINE=1 $(CHECKOUT) -m pytest -q $(SIDE_BY_SIDE) -m "gpu or kernels"

# The rows that matter most come first, and each is saved at once. A step that fails stops no other.
# The untimed pass of pytest compiles everything in several processes. TOY=1 makes this a smoke test.
gpu-bench: export BENCH_TOY := $(TOY)
gpu-bench:
	$(if $(TOY),,$(CHECKOUT) -c "import torch; exit(None if torch.cuda.is_available() else 'gpu-bench needs a CUDA device, or TOY=1')")
	@status=0; for step in \
		"bench.rounds $(if $(TOY),--toy)" \
		"pytest -q bench $(SIDE_BY_SIDE) --benchmark-disable" \
		"pytest -q bench --benchmark-quiet" \
		"bench.memory $(if $(TOY),--toy)" \
		"bench.rounds --more $(if $(TOY),--toy)" \
		bench.report; \
	do echo "== $$step"; $(CHECKOUT) -m $$step || status=1; done; exit $$status

gpu-tune:
	$(CHECKOUT) -m bench.tune $(if $(TOY),--toy)
