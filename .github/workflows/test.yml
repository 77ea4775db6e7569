name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    # It has nvcc and g++, which the tests need even with no GPU.
    container: nvidia/cuda:13.0.1-devel-ubuntu24.04
    timeout-minutes: 30
    env:
      # torch's CPU build, which is several GB smaller.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - run: apt-get update && apt-get install --yes --no-install-recommends git make python3-dev python3-venv
      - uses: actions/checkout@v5
      - run: make test
      - run: make docs
