# `make test` pins torch, so this is what notices when a new release breaks the package or its fast path.
name: newest torch

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    container: nvidia/cuda:13.0.1-devel-ubuntu24.04
    timeout-minutes: 45
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - run: apt-get update && apt-get install --yes --no-install-recommends git make python3-dev python3-venv
      - uses: actions/checkout@v5
      - run: make test TORCH=torch
