BIN := .venv/bin
LATEST := .cache/vllm-latest
ATHERIS := .cache/atheris
export PYTHON ?= python3

.PHONY: setup run test test-slow test-latest test-package test-deploy lint bench bench-auto bench-train soak fuzz facts

setup: .venv/installed

.venv/installed: requirements.lock pyproject.toml scripts/setup.sh
	@scripts/setup.sh
	@touch $@

run: setup
	@exec $(BIN)/draftgate serve HuggingFaceTB/SmolLM2-135M-Instruct --drafter ngram $(ARGS)

test: setup
	$(BIN)/pytest -m "not (slow or latest_only or package or deploy)" -n 2 --dist loadfile $(ARGS)

test-slow: setup
	$(BIN)/pytest -m "slow and not latest_only" $(ARGS)

test-latest: setup
	$(BIN)/python scripts/latest_vllm.py $(LATEST)
	DRAFTGATE_TEST_VLLM=$(CURDIR)/$(LATEST) $(BIN)/pytest -m "latest or latest_only" $(ARGS)

facts: setup
	$(BIN)/python -m scripts.vllm_facts
	$(BIN)/python scripts/latest_vllm.py $(LATEST)
	PYTHONPATH=$(LATEST) DRAFTGATE_TRITON_INTERPRETER=1 $(BIN)/python -m scripts.vllm_facts
	$(BIN)/python -m scripts.chart_facts

test-package: setup
	$(BIN)/pytest -m package $(ARGS)

test-deploy: setup
	scripts/deploy_tools.sh
	$(BIN)/pytest -m deploy $(ARGS)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python -m benchmarks.gateway
	$(BIN)/python -m benchmarks.sizes
	$(BIN)/python -m benchmarks.prompt_files
	$(BIN)/python -m benchmarks.api_process
	$(BIN)/python -m benchmarks.serving

bench-auto: setup
	$(BIN)/python benchmarks/controller.py
	$(BIN)/python -m benchmarks.auto
	$(BIN)/python -m benchmarks.auto draft_model

bench-train: setup
	$(BIN)/python -m benchmarks.train $(ARGS)

soak: setup
	$(BIN)/python -m benchmarks.soak $(ARGS)

# Beside .venv, so that the lock and CI do without it.
$(ATHERIS): .venv/installed
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target $@ "atheris>=3,<4"
	@touch $@

fuzz: $(ATHERIS)
	PYTHONPATH=$(ATHERIS) nice $(BIN)/python -m fuzz $(ARGS)
