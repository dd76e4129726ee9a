PYTHON ?= python3
BIN := .venv/bin
# Where the wrapper exists, everything that starts Ray runs in it, on loopback alone.
OFFLINE ?= $(wildcard ../shared/tools/offline)
export INGEST_TEST_DATA ?= $(abspath $(wildcard ../shared/data))

.PHONY: install demo docs lint test test-slow soak fuzz bench gpu

install: .venv/installed
	@# Compiles the core, if its sources have changed. Its tests fail without it.
	-@$(BIN)/python hatch_build.py
	@# As pip does for a wheel. With PYTHONDONTWRITEBYTECODE, every worker would compile anew.
	@$(BIN)/python -m compileall -q actors ingest jobs

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[torch,tensorflow,dali,arrayrecord,medical,tiff,timm,video,dev]'
	@# A reference for tests and benchmarks. Its pins would downgrade NumPy.
	$(BIN)/pip install --quiet --no-deps mosaicml-streaming==0.13.0
	@# The tests that compare with these models skip without them.
	-$(BIN)/hf download --quiet timm/resnet18.a1_in1k config.json model.safetensors
	-$(BIN)/hf download --quiet facebook/detr-resnet-50 config.json preprocessor_config.json model.safetensors
	touch $@

demo: install
ifdef DATA
	$(OFFLINE) $(BIN)/ingest train "$$DATA" --workers 2 --size 64 --batch-size 16 --epochs 5
else
	$(BIN)/python examples/write_digits.py build/digits
	$(OFFLINE) $(BIN)/ingest train build/digits --workers 2 --size 32 --batch-size 16 --epochs 10
endif

docs: install
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(OFFLINE) $(BIN)/pytest --numprocesses 2 --dist loadgroup

# The tests put it before the newest, which `install` takes.
.venv/oldest-ray: .venv/installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target $@ ray==2.50.0
	touch $@

test-slow: install .venv/oldest-ray
	$(OFFLINE) $(BIN)/pytest -m slow

soak: install
	$(OFFLINE) $(BIN)/python -m tests.support.soak --seconds $${DURATION:-1800} --seed $${SEED:-0}

fuzz: install
	$(BIN)/python -m tests.support.jpeg_fuzzing --seconds $${DURATION:-600} $(if $(DATA)$(INGEST_TEST_DATA),"$${DATA:-$(INGEST_TEST_DATA)}")
	$(BIN)/python -m tests.support.kernel_fuzzing
	$(BIN)/python -m tests.actors.deferred.chains

bench: install
	$(OFFLINE) $(BIN)/python -m benchmarks.compare "$${DATA:-$(INGEST_TEST_DATA)/imagenet}"
	$(OFFLINE) $(BIN)/python -m benchmarks.scripts "$(INGEST_TEST_DATA)"

# With $(PYTHON) itself, which needs neither Ray nor this package installed.
gpu:
	PYTHON="$(PYTHON)" benchmarks/gpu.sh "$${DATA:-$(INGEST_TEST_DATA)/imagenet}"
