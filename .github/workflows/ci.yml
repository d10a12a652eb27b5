name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # One check installs espy from this checkout's git URL.
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2 # For the Temporal dev server.
      - uses: actions/cache@v4
        with:
          key: local-models
          path: |
            ~/.cache/huggingface
            ~/.cache/espy
      - run: bash .ci/run
