name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm # .ci/run installs Debian's packages, as root
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run

  minimum-versions:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install uv
      - run: uv pip compile --resolution lowest-direct --extra all --extra video pyproject.toml --output-file lowest.txt
      - run: uv pip install --system --requirement lowest.txt --editable . pytest hypothesis "httpx<0.28" psutil
      - run: >-
          python -m pytest -m "not hub and not pages"
          tests/e2e/test_promises.py tests/e2e/test_pretend_device.py tests/e2e/test_video.py tests/exporting
          tests/data/test_decoding.py tests/data/readers/test_tables.py tests/data/readers/test_parquet.py
          tests/serving/test_serving.py tests/training/test_tensorboard.py

  # The kernels' cross-compiling and emulation, the browser and the process signals are tested on Linux alone.
  others:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    steps:
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
      - run: python -m pip install --editable ".[all,dev]"
      - run: resnet demo --device cpu
      - run: >-
          python -m pytest --numprocesses 2 -m "not hub and not pages"
          tests/runtime tests/models tests/data tests/tasks tests/retrieval tests/exporting
          tests/e2e/test_promises.py tests/e2e/test_detection.py tests/e2e/test_pretend_device.py
        env:
          PYTHONUTF8: "1"
