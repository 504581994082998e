name: test

on:
  push: {branches: [main]}
  pull_request:

permissions:
  contents: read

jobs:
  kind:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with: {fetch-depth: 0}  # the upgrade tests build earlier releases
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - name: Make room for torch, in the venv and on each node
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/ghc
      - run: make test
        env: {CLUSTER: kind}
