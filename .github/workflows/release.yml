# Builds and checks a release, and keeps it as an artifact of the run. It publishes nothing.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install 1.95 --profile minimal --target aarch64-unknown-linux-gnu && rustup default 1.95
      - run: sudo apt-get update && sudo apt-get install --yes buildah qemu-user libc6-arm64-cross
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: scripts/release
      - run: scripts/image
      - run: scripts/check-release
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/
          if-no-files-found: error
