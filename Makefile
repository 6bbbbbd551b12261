PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
LONG := .venv-long/bin
SIM := .venv-sim/bin
SIM_TORCH := $(shell grep -ow 'torch==[0-9.]*' pyproject.toml)
RING := clients/profd/agent/_recorders/ring

.PHONY: bytecode demo test lint protos baseline docs api programs long exam device-exam faults kills reports bench soak device-soak exits attaches symbols aarch64 matrix gpu sim

demo: .venv/installed
	$(BIN)/profctl demo

test: .venv/installed bytecode
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile --fork-jobs

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint protos
	$(BIN)/buf breaking protos --against protos/baseline.binpb
	protos/generate.sh --check

protos:
	protos/generate.sh

# At a release, once it is committed: from then on, its protocol and its names may only grow.
baseline: .venv/installed
	$(BIN)/buf build protos --exclude-source-info -o protos/baseline.binpb
	name=tests/data/release/$$($(BIN)/python -c 'from importlib.metadata import version; print(version("profd"))'); \
	set -C; git show HEAD:docs/api.txt > $$name-api.txt && \
	git archive HEAD clients daemon plugins/profd protos/profd | xz -9e > $$name.tar.xz

docs: .venv/installed
	$(BIN)/python -m tools.commands docs/commands.md

api: .venv/installed
	$(BIN)/python -m tools.api docs/api.txt

# For the tests of deploy/ and of the API, which skip without them.
programs:
	micromamba create -y -p ./.programs -c conda-forge etcd grpcurl kubernetes-client kubernetes-server

long: .venv-long/installed bytecode
	$(LONG)/pytest -m long

exam: .venv/installed bytecode
	$(BIN)/python -m tests.exam $(ARGS)

device-exam: .venv-sim/installed bytecode
	$(SIM)/python -m tests.exam --device $(ARGS)

FAULTS_ENV := $(if $(filter --nccl,$(ARGS)),.venv-sim,.venv)
faults: $(FAULTS_ENV)/installed bytecode
	$(FAULTS_ENV)/bin/python -m tests.faults $(ARGS)

kills: .venv/installed bytecode
	$(BIN)/python -m tests.faults.kills $(ARGS)

reports: .venv/installed bytecode
	$(BIN)/python -m tests.reports $(ARGS)

bench: .venv-long/installed .venv-sim/installed bytecode
	$(LONG)/python -m benchmarks $(ONLY)

soak: .venv/installed bytecode
	$(BIN)/python -m tests.soak $(ARGS)

device-soak: .venv-sim/installed bytecode
	$(SIM)/python -m tests.device_soak $(ARGS)

exits: .venv/installed bytecode
	$(BIN)/python -m tests.exits $(ARGS)

attaches: .venv/installed bytecode
	$(BIN)/python -m tests.attaches $(ARGS)

symbols: .venv/installed
	$(BIN)/python -m tools.symbols $(ARGS)

aarch64: .venv/installed bytecode
	$(BIN)/python -m tests.aarch64 $(ONLY)

matrix:
	tests/matrix.sh $(ONLY)

# It installs nothing, since a GPU machine may have no network. PYTHON must have torch already.
gpu:
	$(PYTHON) -m tests.gpu $(ONLY)

# Only the files with such tests are collected, since the others need packages of their own.
sim: .venv-sim/installed bytecode
	env -u PYTHONDONTWRITEBYTECODE $(SIM)/pytest -m sim -n 3 --dist worksteal --fork-jobs $(ARGS) \
		$$(grep -rl --include='test_*.py' 'mark\.sim\b' tests | sort)

# As an installed package has. With PYTHONDONTWRITEBYTECODE set, each process would compile anew.
bytecode: $(RING)/libring.so
	$(PYTHON) -m compileall -q clients daemon plugins protos

$(RING)/libring.so: $(wildcard $(RING)/../*/*.cpp clients/profd/agent/*/*.cpp clients/profd/agent/*/*.h) clients/compile_ring.py
	$(PYTHON) clients/compile_ring.py

# torch goes first and alone, so that nothing else chooses a build of it.
.venv/installed: EXTRA := dev
.venv-long/installed: EXTRA := long
.venv/installed .venv-long/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q '$(TORCH)'
	$(@D)/bin/pip install -q -e '.[$(EXTRA)]'
	touch $@

# The 5 GB are a step of their own, which touches nothing else and so can run beside other work.
# Only what jobs import gets bytecode: most of it here, and the rest as the tests run.
.venv-sim/torch: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(SIM)/pip install -q --no-compile '$(SIM_TORCH)' numpy
	env -u PYTHONDONTWRITEBYTECODE $(SIM)/python -c 'import torch._inductor.compile_fx'
	touch $@

.venv-sim/installed: .venv-sim/torch
	$(SIM)/pip install -q --no-compile -e '.[sim]'
	touch $@
