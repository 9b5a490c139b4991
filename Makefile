.DEFAULT_GOAL := help
SHELL := bash
.SHELLFLAGS := -euo pipefail -c

PYTHON ?= python3
STACK ?= local
ROUNDS ?= 1000
SEED ?= 1
MINUTES ?= 30
BIN := $(CURDIR)/.venv/bin
TWO_AT_ONCE := -n 2 --dist loadgroup --no-loadscope-reorder

export AWS_EC2_METADATA_DISABLED := true
export CHECKPOINT_DISABLE := 1
export PULUMI_SKIP_UPDATE_CHECK := true
# Without cached bytecode, each `pulumi` run spends most of its time compiling pulumi_aws.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo test check lint preview test-firecracker test-harnesses test-platform rehearse soak bench docs lock

help: ## List the targets
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 20

demo: .venv/.ready ## Stand the local stack up and run the example
	@tools/demo

test: lint ## Lint, types and every test
	tools/install-packages stack test
	tools/pulumi/install
	tools/install-actionlint
	tools/iam/install
	$(BIN)/pytest $(TWO_AT_ONCE) --durations=10

check: lint ## The quick part of `make test`
	$(BIN)/pytest $(TWO_AT_ONCE) -q -m 'not slow and not firecracker and not harnesses and not platform'

lint: .venv/.ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

preview: .venv/.ready ## Preview STACK against the embedded cloud, into build/preview-STACK.json
	@tools/preview "$(STACK)"

test-firecracker: .venv/.ready ## Run the driver's tests on real microVMs (FIRECRACKER_DIR names the binaries)
	tools/install-packages stack test
	$(BIN)/python -m tools.firecracker_suite

test-harnesses: .venv/.ready ## Run third-party harnesses, Daytona's other SDKs and the code interpreter on a local stack
	tools/install-packages stack test
	tools/pulumi/install
	tools/iam/install
	tools/install-harnesses
	$(BIN)/pytest -m harnesses --durations=10

test-platform: .venv/.ready ## Take dev and prod through promotion, drift, rollback and recovery; boot a host
	tools/install-packages stack test
	tools/pulumi/install
	tools/iam/install
	$(BIN)/pytest -m platform --durations=10

rehearse: .venv/.ready ## From `sandyard init` to `sandyard smoke` on real microVMs, in an emulated EC2 instance
	tools/install-packages stack test
	tools/pulumi/install
	tools/iam/install
	$(BIN)/python -m tools.rehearsal

soak: .venv/.ready ## Create, run and kill while host processes are killed; ROUNDS=1000 SEED=1 MINUTES=30
	tools/install-packages stack
	$(BIN)/python -m tests.soak --rounds "$(ROUNDS)" --seed "$(SEED)" --minutes "$(MINUTES)"

bench: .venv/.ready ## Measure; ONLY=name picks one benchmark, ADDRESS=URL times another E2B-compatible service
ifdef ADDRESS
	$(BIN)/python -m benchmarks address
else
	tools/install-packages stack test bench
	tools/pulumi/install
	$(BIN)/python -m benchmarks $(ONLY)
endif

docs: .venv/.ready ## Generate the pages in docs/reference from the code
	$(BIN)/python -m tools.reference

lock: .venv/.ready ## Pin the dependencies again, after a change to pyproject.toml
	tools/lock

.venv/.ready: requirements/dev.txt
	@PYTHON="$(PYTHON)" tools/install-python
	@touch $@
