# This workflow passes actionlint, but has never run on a forge.
name: test

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: requirements-dev.txt
      - uses: actions/cache@v4
        with:
          path: ~/.cache/stoker-tests/hub
          key: models-${{ hashFiles('tests/support/models.py') }}
      - name: Allow the user namespace of the full-disk test
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run

  # Many tests use Linux's /proc or a shell script, so these systems run the pure tests and a chat.
  other-systems:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    defaults:
      run:
        shell: bash
    env:
      PYTHONUTF8: "1"
    steps:
      - name: Keep the recordings' line ends
        run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
          cache-dependency-path: requirements-dev.txt
      - run: python -m pip install --constraint requirements-dev.txt --editable ".[dev]"
      - name: Pull a model and ask it
        run: |
          stoker run --temperature 0 --max-tokens 20 hf.co/HuggingFaceTB/SmolLM2-135M-Instruct \
            "What is the capital of France?" < /dev/null | tee reply.txt
          grep Paris reply.txt
      # Some test modules import what only Unix has, such as `pty`.
      - run: python -m pytest -n 2 --dist loadfile --pure -rfE
        if: runner.os == 'macOS'
      - run: python -m pytest -n 2 --dist loadfile --pure -rfE tests/{gguf,launch,templates}
        if: runner.os == 'Windows'

  full:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    timeout-minutes: 300
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install micromamba, which fetches the real Ollama and an older engine
        uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: ${{ runner.temp }}/bin/micromamba
          init-shell: none
      - name: Allow the user namespace of the full-disk test
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: PATH="$RUNNER_TEMP/bin:$PATH" make test-full
