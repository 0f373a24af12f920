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
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    # The README calls macOS untested until this has passed there.
    continue-on-error: ${{ matrix.os == 'macos-15' }}
    strategy:
      fail-fast: false
      matrix:
        include:
          # The oldest compilers that the README promises.
          - { os: ubuntu-24.04, python: "3.10", torch: "torch==2.10.*", compiler: g++-12 }
          - { os: ubuntu-24.04, python: "3.13", torch: torch, compiler: clang++-16 }
          - { os: macos-15, python: "3.13", torch: torch, compiler: clang++ }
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

  libtorch:
    # Debian 12 has the oldest C++ library that the wheel's static library must link with.
    needs: wheels
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: wheels
          path: wheelhouse
      - run: python -m pip install --index-url "$TORCH_INDEX" torch
      - run: python -m pip install cmake ninja wheelhouse/loopfuse-*-cp311-*.whl
      - run: cmake -S examples/libtorch -B example -G Ninja -Dloopfuse_DIR="$(python -m loopfuse cmake-dir)"
      - run: cmake --build example
      - run: example/conv_gru
