name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-latest
    # The tests make namespaces and install Debian's packages.
    container:
      image: python:3.11-bookworm
      options: --privileged
    # With an empty cache it compiles Ollama and llama.cpp first.
    timeout-minutes: 75
    env:
      GPU_SCALER_CACHE: /var/cache/gpu-scaler
    steps:
      - uses: actions/checkout@v4
      - uses: actions/cache@v4
        with:
          path: /var/cache/gpu-scaler
          key: rig-${{ hashFiles('tests/rig/install.py') }}
          restore-keys: rig-
      - run: git config --global --add safe.directory '*'
      - run: .ci/run
