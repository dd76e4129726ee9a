PYTHON ?= python3
BIN := .venv/bin
# uv is six times as quick as pip, but does not read pip's settings, such as a mirror's address.
# For those, run `make INSTALL=".venv/bin/pip install"`.
INSTALL ?= $(BIN)/uv pip install --quiet --python $(BIN)/python
EXTRAS := tensorflow,dali,arrayrecord,s3,gcs,masks,medical,tiff,timm,video,dev
# Where the wrapper exists, everything that starts Ray runs in it, on loopback alone.
OFFLINE ?= $(wildcard ../shared/tools/offline)
export INGEST_TEST_DATA ?= $(abspath $(wildcard ../shared/data))
# With this variable, every process would compile torch and Ray anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo wheel docs lint test pytest test-slow test-arm soak fuzz bench gpu

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile uv

# What training and predicting need.
.venv/main: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable '.[timm]'
	touch $@

# What the tests need.
.venv/installed: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable '.[$(EXTRAS)]'
	@# A reference for tests and benchmarks. Its pins would downgrade NumPy.
	$(INSTALL) --no-deps mosaicml-streaming==0.13.0
	@# The tests that compare with these models skip without them.
	-$(BIN)/hf download --quiet timm/resnet18.a1_in1k config.json model.safetensors
	-$(BIN)/hf download --quiet facebook/detr-resnet-50 config.json preprocessor_config.json model.safetensors
	@# For programs that are started outside make, and may not write bytecode.
	-$(BIN)/python -W ignore -m compileall -qq -j 0 -x '/tests?/' .venv/lib
	touch .venv/main $@

install: .venv/installed
	@# Compiles the core, if its sources have changed. Its tests fail without it.
	-@$(BIN)/python hatch_build.py
	@$(BIN)/python -m compileall -q actors ingest jobs

# Trains on DATA, or else on the tests' photographs, or else on pieces of scikit-image's.
PHOTOS := $(or $(wildcard $(INGEST_TEST_DATA)/imagenet),build/photos)
MODEL := timm/resnet18.a1_in1k
demo: .venv/main $(if $(DATA),,$(PHOTOS))
	-@$(BIN)/python hatch_build.py
	@model="--model $(MODEL)"; \
	$(BIN)/hf download --quiet $(MODEL) config.json model.safetensors >/dev/null 2>&1 || \
	  { echo "$(MODEL) cannot be downloaded, so a small network starts untrained"; model=; }; \
	set -x; HF_HUB_OFFLINE=1 $(OFFLINE) $(BIN)/ingest train "$${DATA:-$(PHOTOS)}" $$model --trainers 2 --batch-size 8 --size 128 --epochs 2

build/photos: | .venv/main
	$(INSTALL) --no-deps scikit-image
	$(BIN)/python examples/write_photo_pieces.py $@

# auditwheel refuses a wheel without the core, and tags it with the oldest glibc that it runs on.
wheel: | $(BIN)/uv
	$(INSTALL) auditwheel patchelf
	rm -rf build/wheel
	$(BIN)/uv build --quiet --python $(BIN)/python --out-dir build/wheel
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl

docs: install
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint pytest

pytest: install
	$(OFFLINE) $(BIN)/pytest --numprocesses 2 --dist loadgroup

# The tests put it before the newest, which `install` takes.
.venv/oldest-ray: .venv/installed
	$(INSTALL) --no-deps --upgrade --target $@ ray==2.50.0
	touch $@

test-slow: install .venv/oldest-ray
	$(OFFLINE) $(BIN)/pytest -m slow

# Needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user.
test-arm: install
	CI=true $(BIN)/pytest -m slow tests/actors/core/test_arm.py

soak: install
	$(OFFLINE) $(BIN)/python -m tests.support.soak --seconds $${DURATION:-1800} --seed $${SEED:-0}

fuzz: install
	$(BIN)/python -m tests.support.jpeg_fuzzing --seconds $${DURATION:-600} $(if $(DATA)$(INGEST_TEST_DATA),"$${DATA:-$(INGEST_TEST_DATA)}")
	$(BIN)/python -m tests.support.kernel_fuzzing
	$(BIN)/python -m tests.actors.deferred.chains

# The figures of docs/performance.md. torchcodec needs FFmpeg's shared libraries.
BENCH := $(OFFLINE) $(BIN)/python -m benchmarks
FOLDERS := "$${DATA:-$(INGEST_TEST_DATA)/imagenet}"
bench: install
	$(INSTALL) --no-deps torchcodec
	$(BENCH).compare $(FOLDERS) --work imagenet simclr randaugment --seconds 3 --warm-up 2 --chart build/speed.png
	$(BENCH).scripts "$(INGEST_TEST_DATA)" --seconds 3 --warm-up 1
	$(BENCH).video "$(INGEST_TEST_DATA)/video" --parts together pack memory --seconds 3
	$(BENCH).video "$(INGEST_TEST_DATA)/video" --parts files --seconds 3 --rounds 1
	$(BENCH).buckets $(FOLDERS) --seconds 3
	$(BENCH).buckets --planning
	$(BENCH).starting $(FOLDERS) --seconds 2
	$(BENCH).decoding $(FOLDERS)
	$(BENCH).s3 $(FOLDERS) --only pack files --seconds 3
	$(BENCH).detection "$(INGEST_TEST_DATA)/coco" --rounds 3 --seconds 3
	$(BENCH).recipes "$(INGEST_TEST_DATA)" --rounds 3

# With $(PYTHON) itself, which needs neither Ray nor this package installed.
gpu:
	PYTHON="$(PYTHON)" benchmarks/gpu.sh "$${DATA:-$(INGEST_TEST_DATA)/imagenet}"
