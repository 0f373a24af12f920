name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  # PyPI's build of PyTorch brings gigabytes of CUDA libraries.
  TORCH_INDEX: https://download.pytorch.org/whl/cpu

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", torch: "torch==2.10.*", compiler: g++ }
          - { python: "3.13", torch: torch, compiler: clang++ }
    env:
      CXX: ${{ matrix.compiler }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install --index-url "$TORCH_INDEX" "${{ matrix.torch }}"
      - run: .ci/run

  wheels:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: pipx run "cibuildwheel~=3.0" --output-dir wheelhouse
        env:
          CIBW_BUILD: cp31[0-4]-manylinux_x86_64
          CIBW_BEFORE_TEST: python -m pip install --index-url ${{ env.TORCH_INDEX }} torch
          CIBW_TEST_COMMAND: python -m loopfuse doctor
      - uses: actions/upload-artifact@v4
        with:
          name: wheels
          path: wheelhouse/*.whl
