# Each target creates the virtual environment that it needs.
PYTHON ?= python3
PIP = -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test test-integrations lint benchmark

demo: .venv-demo/ready
	.venv-demo/bin/loaderd demo

test: .venv/ready
	.venv/bin/pytest --numprocesses auto --maxprocesses 8

test-integrations: .venv-integrations/ready
	KERAS_BACKEND=tensorflow .venv-integrations/bin/pytest tests/test_keras.py
	KERAS_BACKEND=jax .venv-integrations/bin/pytest tests/test_keras.py
	.venv-integrations/bin/pytest tests/integrations

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

benchmark: .venv-benchmark/ready
	.venv-benchmark/bin/python benchmarks/compare.py $(ARGS)

.venv-demo/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) --editable .
	touch $@

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) --editable '.[dev]'
	touch $@

.venv-integrations/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) --editable '.[integrations]'
	touch $@

.venv-benchmark/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) --editable '.[benchmark]'
	touch $@
