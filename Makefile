PYTHON_VERSION := $(shell cat .python-version)
SUPPORTED_VERSIONS := 3.13 $(PYTHON_VERSION)
PRINT_VERSION := -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null
INSTALL_HINT := Install Python $(PYTHON_VERSION) with its venv module (python.org), or install uv (docs.astral.sh/uv)
REQUIREMENTS := $(if $(COLAB_RELEASE_TAG),requirements-colab.txt,requirements.txt)
PYTEST = OMP_NUM_THREADS=1 $(PYTHON) -m pytest --numprocesses 2 --dist worksteal

# For `make submission` and `make report`. Without LABELS or IMM, the data set is downloaded.
LABELS ?=
IMM ?=
TEST ?= labels_ibug_300W_test_parsed.xml
RECIPE ?= kaggle
IMAGE_DIRECTORY = $(if $(LABELS),$(shell dirname "$(LABELS)"),$(shell dirname "$$(find data/ibug/download -name labels_ibug_300W_train.xml)"))

.DEFAULT_GOAL := install
.PHONY: environment install install-dev demo submission submission.csv report gpu-check test test-unit test-slow

ifneq ($(VIRTUAL_ENV)$(CONDA_PREFIX)$(COLAB_RELEASE_TAG),)
# In Colab or an active environment, use its Python.
PYTHON := python
ACTIVE_VERSION := $(shell python $(PRINT_VERSION))
environment:
ifeq ($(filter $(ACTIVE_VERSION),$(SUPPORTED_VERSIONS)),)
	@echo "error: the active environment has Python $(ACTIVE_VERSION), and facepoints requires 3.13 or $(PYTHON_VERSION)." >&2
	@echo "Deactivate it, so that make creates .venv. If necessary: $(INSTALL_HINT)." >&2; exit 1
endif
else
# Otherwise use .venv, and create it unless it has PYTHON_VERSION and pip.
PYTHON := .venv/bin/python
environment:
	@[ "$$($(PYTHON) $(PRINT_VERSION))" = $(PYTHON_VERSION) ] && [ -x .venv/bin/pip ] && exit; \
	echo "Creating .venv with Python $(PYTHON_VERSION)"; \
	for python in python$(PYTHON_VERSION) python3; do \
	  [ "$$($$python $(PRINT_VERSION))" = $(PYTHON_VERSION) ] && $$python -m venv --clear .venv && exit; \
	done; \
	command -v uv >/dev/null && uv venv --clear --seed --python $(PYTHON_VERSION) .venv && exit; \
	echo "error: cannot create .venv with Python $(PYTHON_VERSION). $(INSTALL_HINT), and run make again." >&2; exit 1
endif

install: environment
	$(PYTHON) -m pip install --quiet -r $(REQUIREMENTS)

install-dev: environment
	$(PYTHON) -m pip install --quiet -r $(REQUIREMENTS) -r requirements-dev.txt

demo: install
	$(PYTHON) data_prep.py sample --out demo/data
	$(PYTHON) train.py kaggle --data demo/data --out demo/run --minutes 0.5 --size 96 --pretrained false
	$(PYTHON) predict.py demo/data/ibug/test.xml --model demo/run --out demo/predictions.csv --draw demo/drawn
	$(PYTHON) submit.py demo/predictions.csv --out demo/submission.csv
	$(PYTHON) grade.py demo/submission.csv --labels demo/data/ibug/test_labels.xml --train demo/data/ibug/train.xml --out demo/grades.csv
	$(PYTHON) -c 'from skimage import data, io; io.imsave("demo/astronaut.png", data.astronaut())'
	$(PYTHON) predict.py demo/astronaut.png --model default --out demo/astronaut.json --draw demo

submission: install
	@test -f "$(TEST)" || { echo "$(TEST) is missing. Get it from the class's Kaggle page, then: make submission TEST=path/to/it.xml"; exit 1; }
	$(PYTHON) data_prep.py ibug $(if $(LABELS),"$(LABELS)")
	$(PYTHON) train.py $(RECIPE) --out runs/$(RECIPE)
	$(MAKE) --no-print-directory submission.csv

# This is a separate target, so that IMAGE_DIRECTORY is evaluated after the download.
submission.csv:
	$(PYTHON) predict.py "$(TEST)" --images "$(IMAGE_DIRECTORY)" --model runs/$(RECIPE)
	$(PYTHON) submit.py

report: install
	$(PYTHON) data_prep.py imm $(if $(IMM),"$(IMM)")
	$(PYTHON) train.py part1 --compare
	$(PYTHON) train.py part2 --compare
	$(PYTHON) report.py runs/part1 runs/part2

gpu-check: install
	$(PYTHON) -m benchmarks.gpu_check

test: install-dev
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTEST) tests/unit tests/integration tests/slow

test-unit: install-dev
	$(PYTEST) tests/unit

test-slow: install-dev
	$(PYTEST) -m slow
