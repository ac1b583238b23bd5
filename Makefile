# Each target creates the virtual environment that it needs.
PYTHON ?= python3
CONSTRAINTS = constraints.txt
PIP = -m pip install --quiet --disable-pip-version-check --constraint $(CONSTRAINTS)
PYTEST = pytest --numprocesses auto --maxprocesses 8
# Failing calls, dying processes, scarce memory, slow disks and many ranks. These would take `make test` over ten minutes.
STRESS = tests/storage/test_failing_calls.py tests/storage/test_beyond_memory.py tests/storage/test_slow_storage.py \
    tests/daemon/test_recovery.py tests/system/test_budgets.py tests/e2e/test_ranks.py tests/e2e/test_nodes.py \
    tests/e2e/test_resumed_example.py
# loaderd as users meet it: installed, in the examples, as a command and a service, under Keras and launchers, and beside
# earlier releases. These would too.
E2E = tests/e2e tests/cli tests/daemon/test_serve.py tests/daemon/test_bad_clients.py tests/daemon/test_deployment.py \
    tests/client/test_keras.py tests/system/test_launchers.py tests/compat
TORCHVISION = tests/integrations/test_torchvision.py
# h5py has no wheel for 3.15 yet.
NEWEST_PYTHON = 3.14.8
OLDEST_PYTHON = 3.11.0
# The S3 server that stands in for a cloud.
SEAWEEDFS = 4.18
WEED = $(CURDIR)/.venv-seaweedfs/conda/bin/weed
# Many containers set this. Each of the many processes that the tests start would then compile the source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-e2e test-stress test-stores test-versions test-newest test-oldest test-integrations lint
.PHONY: benchmark benchmark-buckets gpu-check

demo: .venv-demo/ready
	.venv-demo/bin/loaderd demo

test: .venv/ready
	.venv/bin/$(PYTEST) $(addprefix --ignore=,$(E2E) $(STRESS))

test-e2e: .venv/ready
	.venv/bin/$(PYTEST) $(E2E) $(addprefix --ignore=,$(STRESS))

test-stress: .venv/ready
	.venv/bin/$(PYTEST) $(STRESS)

# Buckets and HTTP, against servers on loopback.
test-stores: .venv/ready .venv-seaweedfs/ready
	WEED=$(WEED) .venv/bin/$(PYTEST) tests/stores

# The tests that need no framework, on conda-forge's Pythons, which are built without some of Linux's calls.
test-versions: test-newest test-oldest

test-newest: .venv-newest/ready
	.venv-newest/bin/$(PYTEST) --without-frameworks

test-oldest: .venv-oldest/ready
	.venv-oldest/bin/$(PYTEST) --without-frameworks

test-integrations: .venv-integrations/ready
	KERAS_BACKEND=tensorflow .venv-integrations/bin/pytest tests/client/test_keras.py
	KERAS_BACKEND=jax .venv-integrations/bin/pytest tests/client/test_keras.py
	.venv-integrations/bin/pytest tests/integrations --ignore $(TORCHVISION)
	PYTHONPATH=.venv-integrations/torchvision .venv-integrations/bin/pytest $(TORCHVISION)

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

benchmark: .venv-benchmark/ready
	.venv-benchmark/bin/python benchmarks/compare.py $(ARGS)

benchmark-buckets: .venv-benchmark-buckets/ready .venv-seaweedfs/ready
	WEED=$(WEED) .venv-benchmark-buckets/bin/python benchmarks/buckets.py $(ARGS)

# A GPU machine often has its own torch and no network, so nothing is installed if $(PYTHON) has the dependencies.
gpu-check: export PYTHONPATH := $(CURDIR):$(CURDIR)/client$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-check:
	@if $(PYTHON) -c 'import loaderd, torch, uvloop, zmq'; then $(PYTHON) benchmarks/gpu.py --test $(ARGS); else \
	    echo "$(PYTHON) lacks a dependency, so .venv is used."; \
	    $(MAKE) .venv/ready && .venv/bin/python benchmarks/gpu.py --test $(ARGS); fi

.venv-demo/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) --editable .
	touch $@

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) --editable '.[dev]'
	touch $@

# Makes the target's folder anew, with the given package of conda-forge in conda/.
define conda_package
@command -v micromamba >/dev/null || { echo "Install micromamba: it fetches $(1) for this target." >&2; exit 1; }
rm -rf $(@D)
micromamba create --quiet --yes --prefix $(abspath $(@D))/conda --override-channels --channel conda-forge $(1)
endef

# Makes the target's environment anew, from conda-forge's Python of the given version.
define conda_venv
$(call conda_package,python=$(1))
$(@D)/conda/bin/python -m venv $(@D)
endef

.venv-seaweedfs/ready: Makefile
	$(call conda_package,seaweedfs=$(SEAWEEDFS))
	touch $@

.venv-newest/ready: pyproject.toml constraints.txt Makefile
	$(call conda_venv,$(NEWEST_PYTHON))
	$(@D)/bin/python $(PIP) --editable '.[test]'
	touch $@

.venv-oldest/ready: CONSTRAINTS = $(@D)/constraints.txt
.venv-oldest/ready: pyproject.toml constraints.txt Makefile .ci/oldest.py
	$(call conda_venv,$(OLDEST_PYTHON))
	$(@D)/bin/python .ci/oldest.py > $(CONSTRAINTS)
	$(@D)/bin/python $(PIP) --editable '.[test]'
	touch $@

# torchvision gets a folder of its own: the trainers import it if they find it, which fails beside a CPU build of torch.
.venv-integrations/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) --editable '.[integrations]'
	$(@D)/bin/python $(PIP) --no-deps --upgrade --target $(@D)/torchvision torchvision
	touch $@

.venv-benchmark/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) --editable '.[benchmark]'
	touch $@

.venv-benchmark-buckets/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) --editable '.[benchmark-buckets]'
	$(@D)/bin/python $(PIP) --no-deps litdata
	touch $@
