name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for the environment of 10 GB
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      # It installs Debian packages, and the tests make network namespaces.
      - run: sudo --preserve-env env "PATH=$PATH" bash .ci/run
