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
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt && rustup default 1.95
      - run: rustup target add x86_64-pc-windows-msvc
      # PyTorch and its CUDA libraries need the room.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run
