BIN := .venv/bin
ATHERIS := .cache/atheris
HEAD := .cache/bench/eagle3/drafter
export PYTHON ?= python3
# One queue of files, the longest first. Tests in one file share engines.
PYTEST := $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: setup run rigs test test-all test-gpu test-slow test-latest test-package test-deploy lint bench bench-auto bench-lookup bench-tenants bench-train bench-learn soak fuzz facts manual

setup: .venv/installed

.venv/installed: requirements.lock pyproject.toml scripts/setup.sh
	@scripts/setup.sh
	@touch $@

run: setup
	@exec $(BIN)/draftgate serve HuggingFaceTB/SmolLM2-135M-Instruct --drafter ngram $(ARGS)

rigs: setup
	$(BIN)/python -m scripts.rigs

test: setup
	$(PYTEST) -m "not (slow or rig or package or deploy)" $(ARGS)

test-slow: setup
	$(PYTEST) -m "slow and not rig" $(ARGS)

test-latest: rigs
	$(PYTEST) -m rig $(ARGS)

test-package: setup
	$(BIN)/pytest -m package $(ARGS)

test-deploy: setup
	scripts/deploy_tools.sh
	$(PYTEST) -m deploy $(ARGS)

test-all: rigs
	scripts/deploy_tools.sh
	$(PYTEST) $(ARGS)

# With the vLLM that is installed, and not that of .venv.
test-gpu:
	@$(PYTHON) -m tests.gpu $(ARGS)

facts: setup
	$(BIN)/python -m scripts.facts

manual: setup
	$(BIN)/python -m scripts.manual

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python -m benchmarks.gateway
	$(BIN)/python -m benchmarks.held
	$(BIN)/python -m benchmarks.sizes
	$(BIN)/python -m benchmarks.prompt_files
	$(BIN)/python -m benchmarks.api_process
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.continuation
	$(MAKE) bench-lookup

$(HEAD): | setup
	$(BIN)/python -m benchmarks.train --keep .cache/bench --head-only

bench-lookup: $(HEAD)
	$(BIN)/python -m benchmarks.lookup $(HEAD) $(ARGS)

bench-tenants: setup
	$(BIN)/python -m benchmarks.tenants $(ARGS)

bench-auto: setup
	$(BIN)/python benchmarks/controller.py
	$(BIN)/python -m benchmarks.auto
	$(BIN)/python -m benchmarks.auto draft_model

bench-train: setup
	$(BIN)/python -m benchmarks.train $(ARGS)

bench-learn: $(HEAD)
	$(BIN)/python -m benchmarks.trial
	$(BIN)/python -m benchmarks.learn $(HEAD) $(ARGS)

soak: setup
ifneq ($(ARGS),changes)
	$(BIN)/python -m benchmarks.soak $(ARGS)
endif
ifeq ($(filter-out changes,$(ARGS)),)
	TEST_EXAMPLES=60 $(BIN)/pytest tests/faults/test_changes_at_random.py
endif

# Beside .venv, so that the lock and CI do without it.
$(ATHERIS): .venv/installed
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target $@ "atheris>=3,<4"
	@touch $@

fuzz: $(ATHERIS)
	PYTHONPATH=$(ATHERIS) nice $(BIN)/python -m fuzz $(ARGS)
