PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
NATIVE := src/resnetkit/backends/native
CIFAR ?= cifar10
PHOTOS ?=

.PHONY: demo test test-windows lint gpu-check bench bench-photos bench-scale bench-deploy bench-search bench-boxes bench-pixels bench-tools bench-wide

demo: .venv/all.installed
	$(BIN)/resnet demo

# Two test processes share the cores, so idle threads must sleep rather than spin.
test: export OMP_WAIT_POLICY = passive
test: .venv/dev.installed
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

# The tests on Windows' Python, under Wine. OPTIONS go to pytest, as in "tests/data -x".
test-windows:
	PYTHON="$(PYTHON)" .ci/wine install
	.ci/wine python -m pytest $(OPTIONS)

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# This installs nothing, so that it needs no network. Without .venv it takes PYTHON, with the dev extra's packages.
# CIFAR is a folder with CIFAR-10. OPTIONS can be "--out FOLDER", or "--rehearse" on a machine with no GPU.
gpu-check: export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-check:
	$(if $(wildcard .venv),$(BIN)/python,$(PYTHON)) benchmarks/gpu_check.py \
		$(if $(filter-out cifar10,$(CIFAR)),--cifar "$(CIFAR)") $(if $(PHOTOS),--photos "$(PHOTOS)") $(OPTIONS)

# CIFAR is CIFAR-10 as DATA. PHOTOS is a folder with train/ and val/ folders of classes.
# OPTIONS can be "--precision fp32" or "--avx2".
bench: .venv/bench.installed
	$(BIN)/python benchmarks/speed.py --cifar "$(CIFAR)" --photos "$(PHOTOS)" $(OPTIONS)

# Here PHOTOS may also be a folder that holds clothing, coffee_leaf, grocery and trashnet.
# OPTIONS can be "--seeds 1", "--minutes 20", "--shots 5" or "--peers" with none or some of fastai and dinov2.
bench-photos: .venv/bench.installed
	$(if $(PHOTOS),,$(error Give the photos: make bench-photos PHOTOS=folder))
	$(BIN)/python benchmarks/finetune.py "$(PHOTOS)" $(OPTIONS)

bench-scale: .venv/bench.installed
	$(BIN)/python benchmarks/scaling.py "$(PHOTOS)"

# EXPORT is ResNet-50 in int8, from: resnet export resnet50 --int8 --data IMAGENET --out FILE
bench-deploy: .venv/bench.installed
	$(BIN)/python benchmarks/exports.py "$(EXPORT)" "$(PHOTOS)"
	$(BIN)/python benchmarks/serving.py "$(EXPORT)" "$(PHOTOS)"

bench-search: .venv/bench.installed
	$(BIN)/python benchmarks/retrieval.py "$(PHOTOS)"

# BOXES is a folder that holds the sets named in SETS, each with a training and a validation split.
SETS ?= aquarium bccd iotkits road_signs
bench-boxes: .venv/bench.installed
	$(if $(BOXES),,$(error Give the folder of the data sets: make bench-boxes BOXES=folder))
	$(BIN)/python benchmarks/detection.py $(foreach set,$(SETS),"$(BOXES)/$(set)") $(OPTIONS)

# MASKS is one or more data sets of class masks or polygons. OPTIONS can be "--steps 500" or "--peers FPN".
bench-pixels: .venv/bench.installed
	$(if $(MASKS),,$(error Give the data: make bench-pixels MASKS="camvid iotkits"))
	$(BIN)/python benchmarks/semantic.py $(MASKS) $(OPTIONS)

# PHOTOS is class folders, and BOXES one folder of images with boxes. OPTIONS can be "--rows 'resnet info*'".
bench-wide: .venv/bench.installed
	$(if $(and $(PHOTOS),$(BOXES)),,$(error Give the data: make bench-wide PHOTOS=folder BOXES=folder))
	$(BIN)/python benchmarks/wide.py "$(PHOTOS)" "$(BOXES)" $(OPTIONS)

bench-tools: .venv/bench.installed .venv/tools/installed
	$(BIN)/python benchmarks/round_trips.py .venv/tools/$(notdir $(BIN))/python

# The labelling tools take 700 MB, so they have an environment of their own.
.venv/tools/installed: | .venv/pyvenv.cfg
	$(PYTHON) -m venv .venv/tools
	.venv/tools/$(notdir $(BIN))/python -m pip install --quiet $(PIP_FLAGS) datumaro==1.13.12 label-studio-sdk==2.1.2
	touch $@

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

# Installing also compiles the native kernels.
.venv/%.installed: pyproject.toml $(wildcard $(NATIVE)/builds.py $(NATIVE)/kernels/*) | .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet $(PIP_FLAGS) --editable ".[all,$*]"
	touch $@
