# make setup      a virtual environment with kvferry and an engine
# make sglang     another one, with SGLang; test-sglang runs its tests
# make demo       serve a small model, prefill and decode apart
# make test       linters and tests; test-slow and test-long run the slower ones
# make test-gpu   all that needs a GPU, on the machine's own torch, in 8 minutes and one report
# make gpu-wheels fetch what test-gpu installs, for a machine with no network
# make simulate   a million simulated handoffs
# make fuzz       a coverage-guided run over the parsers
# make bench      compare with NIXL, Mooncake, vllm-router and smg
# make chaos      break a real fleet under load, and check every answer
#
# PYTHON       makes the environment; 3.11 or newer
# VENV         where the environment is; a vLLM that it already has is kept
# ENGINE       auto, cpu or gpu
# TORCH_INDEX  address of PyTorch's CPU wheel index, for a much smaller download without a GPU
# TESTS        for test-slow, pytest's arguments that choose among its tests
# TRACES       for bench, the folder of the public traces; without it, they are not replayed
#
# For test-gpu, PYTHON is the one that has torch. By default it is VENV's, if that has torch.
# WHEELS       the folder that gpu-wheels fills; test-gpu then installs only from there
# REPORT       the file that test-gpu writes
# REHEARSE     if set and there is no GPU, test-gpu runs its steps on the CPU
# GPU_PYTHON_VERSION, GPU_PROCESSOR   of the machine for which gpu-wheels fetches
PYTHON ?= python3
VENV ?= .venv
ENGINE ?= auto
REPORT ?= gpu-report.md
GPU_PYTHON_VERSION ?= 3.12
GPU_PROCESSOR ?= x86_64
export TORCH_INDEX
export PIP_DISABLE_PIP_VERSION_CHECK = 1

BIN := $(VENV)/bin
DONE := $(VENV)/.done
# Without bytecode an engine takes twice as long to start, and Python may be told not to write it.
INSTALL := $(BIN)/python -m pip install --quiet --compile --no-warn-conflicts
PINS := requirements/constraints.txt
NATIVE := $(wildcard setup.py src/kvferry/*/native/*.[ch])
TRANSPORT_FILES := $(PINS) $(wildcard requirements/transports*.txt) scripts/install-transports
INSTALL_TRANSPORTS := scripts/install-transports --compile \
	$$([ $(ENGINE) != cpu ] && nvidia-smi -L 2>/dev/null | grep -q '^GPU' || echo --cpu)

# The scheduler tests also run on the newest vLLM. It cannot serve on a CPU, but its scheduler
# runs there, on the older release's dependencies.
NEWEST_VLLM := 0.35.0
NEWEST_VLLM_DIR := $(abspath $(VENV))/vllm-$(NEWEST_VLLM)
PYTEST_ON_NEWEST_VLLM := PYTHONPATH=$(NEWEST_VLLM_DIR) $(BIN)/pytest --expect-vllm=$(NEWEST_VLLM) \
	tests/engines/vllm/scheduler tests/engines/vllm/test_routes.py tests/support/test_scheduler.py

# The bridges' tests run each trainer in a process of its own, which alone sees this folder.
TRAINERS_DIR := $(VENV)/trainers

# SGLang and vLLM want different versions of the same packages.
SGLANG := $(VENV)/sglang

VENV_HAS_TORCH := $(wildcard $(VENV)/lib/*/site-packages/torch)
TORCH_PYTHON := $(if $(and $(filter file,$(origin PYTHON)),$(VENV_HAS_TORCH)),$(BIN)/python,$(PYTHON))

.PHONY: sglang test-sglang gpu-wheels
.PHONY: setup demo lint test test-newest-vllm test-slow test-long test-gpu simulate fuzz bench chaos
.NOTPARALLEL:

setup: $(DONE)/engine $(DONE)/project

sglang: $(DONE)/sglang

demo: setup
	@exec $(BIN)/kvferry up --demo

lint: $(DONE)/project $(DONE)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports

test: setup lint
	$(BIN)/pytest

test-newest-vllm: setup $(DONE)/dev $(DONE)/vllm-$(NEWEST_VLLM)
	$(PYTEST_ON_NEWEST_VLLM)

test-slow: test-newest-vllm $(DONE)/trainers $(DONE)/transports $(DONE)/kubernetes
	$(BIN)/pytest -m 'slow and not long' $(TESTS)

test-long: setup $(DONE)/sglang-transports $(DONE)/vllm-$(NEWEST_VLLM) \
		$(DONE)/dev $(DONE)/trainers $(DONE)/transports $(DONE)/ray $(DONE)/kubernetes
	$(BIN)/pytest -m long
	$(PYTEST_ON_NEWEST_VLLM) -m 'slow or long'
	$(SGLANG)/bin/pytest -m long tests/engines/sglang

test-sglang: sglang
	$(SGLANG)/bin/pytest tests/engines/sglang

test-gpu:
	@$(TORCH_PYTHON) -m tests.system.gpu --venv $(VENV)/gpu --report $(REPORT) \
		$(if $(WHEELS),--wheels $(WHEELS)) $(if $(REHEARSE),--rehearse)

gpu-wheels:
	@scripts/download-wheels $(PYTHON) $(or $(WHEELS),wheels) $(GPU_PYTHON_VERSION) $(GPU_PROCESSOR)

simulate: $(DONE)/project
	$(BIN)/python -m tests.system.simulator --handoffs 1000000
	$(BIN)/python -m tests.system.simulator --load --handoffs 100000
	$(BIN)/python -m tests.system.simulator --moves --handoffs 20000

fuzz: $(DONE)/project
	@$(INSTALL) -c $(PINS) atheris
	$(BIN)/python -m tests.protocol.fuzz

bench: setup $(DONE)/dev $(DONE)/transports $(DONE)/sglang-transports $(DONE)/smg
	$(BIN)/python -m benchmarks.transfer
	$(BIN)/python -m benchmarks.pull_stages
	$(BIN)/python -m benchmarks.striping
	$(BIN)/python -m benchmarks.transport_overhead
	unshare --map-root-user --net sh -c 'ip link set lo up && $(BIN)/python -m benchmarks.one_sided'
	$(BIN)/python -m benchmarks.receivers
	$(BIN)/python -m benchmarks.first_token
	$(BIN)/python -m benchmarks.overlap
	$(BIN)/python -m benchmarks.device --device cpu
	$(BIN)/python -m benchmarks.router
	$(BIN)/python -m benchmarks.router.workers
	$(BIN)/python -m benchmarks.planning
	$(BIN)/python -m benchmarks.failover
	$(BIN)/python -m benchmarks.migration
	$(BIN)/python -m benchmarks.overload
	$(BIN)/python -m benchmarks.reuse $(if $(TRACES),--traces $(TRACES))
	$(BIN)/python -m benchmarks.hidden_states
	$(BIN)/python -m benchmarks.records
	$(SGLANG)/bin/python -m benchmarks.sglang_transfer

chaos: setup
	@exec $(BIN)/kvferry bench --chaos

$(DONE)/venv:
	@scripts/check-machine $(if $(wildcard $(BIN)/pip),$(BIN)/python,$(PYTHON))
	@test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@mkdir -p $(DONE) && touch $@

$(DONE)/engine: $(DONE)/venv $(PINS) $(wildcard requirements/engine-*.txt) scripts/install-engine
	@scripts/install-engine $(VENV) $(ENGINE)
	@touch $@

$(DONE)/project: $(DONE)/venv $(PINS) requirements/project.txt pyproject.toml $(NATIVE)
	@echo "Building kvferry."
	@$(INSTALL) -r requirements/project.txt
	@$(BIN)/python -m compileall -q src
	@touch $@

$(DONE)/sglang-engine: $(DONE)/venv requirements/sglang.txt requirements/sglang-cpu.txt \
		scripts/install-sglang scripts/no_sgl_kernel.py
	@test -x $(SGLANG)/bin/pip || $(PYTHON) -m venv $(SGLANG)
	@scripts/install-sglang $(SGLANG) $(ENGINE)
	@touch $@

$(DONE)/sglang: $(DONE)/sglang-engine pyproject.toml $(NATIVE)
	@$(SGLANG)/bin/python -m pip install --quiet --no-warn-conflicts -e .
	@touch $@

$(DONE)/sglang-transports: $(DONE)/sglang $(TRANSPORT_FILES) requirements/sglang-bench.txt
	$(SGLANG)/bin/python $(INSTALL_TRANSPORTS)
	$(SGLANG)/bin/python -m pip install --quiet --no-deps -r requirements/sglang-bench.txt
	@touch $@

$(DONE)/dev: $(DONE)/venv $(PINS) requirements/dev.txt
	$(INSTALL) -r requirements/dev.txt
	@touch $@

$(DONE)/transports: $(DONE)/engine $(TRANSPORT_FILES)
	$(BIN)/python $(INSTALL_TRANSPORTS)
	@touch $@

# Little of these is ever imported, so compiling them all would cost more than it saves.
$(DONE)/trainers: $(DONE)/venv requirements/trainers.txt
	@rm -rf $(TRAINERS_DIR)
	$(INSTALL) --no-compile --no-deps --target $(TRAINERS_DIR) -r requirements/trainers.txt
	@touch $@

$(DONE)/ray: $(DONE)/venv requirements/ray.txt
	@rm -rf $(VENV)/ray
	$(INSTALL) --no-deps --target $(VENV)/ray -r requirements/ray.txt
	@touch $@

$(DONE)/smg: $(DONE)/venv requirements/smg.txt
	@rm -rf $(VENV)/smg
	$(INSTALL) --no-deps --target $(VENV)/smg -r requirements/smg.txt
	@touch $@

# Without micromamba, mamba or conda this fails. The chart's tests then skip, or in CI fail.
$(DONE)/kubernetes: $(DONE)/venv scripts/install-kubernetes
	-scripts/install-kubernetes $(VENV)/kubernetes && touch $@

$(DONE)/vllm-$(NEWEST_VLLM): $(DONE)/venv
	$(INSTALL) --no-deps --upgrade --target $(NEWEST_VLLM_DIR) vllm==$(NEWEST_VLLM)
	@touch $@
