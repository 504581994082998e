name: test

on:
  push: {branches: [main]}
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    name: ${{ matrix.name }}
    strategy:
      fail-fast: false
      matrix:
        include:
          # The runner's user is not root, so this one skips what needs root.
          - name: processes
            command: make lint test-processes
          - name: processes, as root
            command: sudo --preserve-env env "PATH=$PATH" SKIP_NOTHING=1 make test-processes
          - name: kind
            command: CLUSTER=kind SKIP_NOTHING=1 make test-cluster
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
        with: {fetch-depth: 0}  # the upgrade tests build earlier releases
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - name: Make room for torch and vLLM, here and on each node
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/ghc
      - name: Install what Mooncake and vLLM need
        run: sudo apt-get update -qq && sudo apt-get install -qq -y g++ ibverbs-utils iproute2
      - name: Allow the nodes of two kind clusters enough of inotify
        if: matrix.name == 'kind'
        run: sudo sysctl fs.inotify.max_user_instances=1024 fs.inotify.max_user_watches=1048576
      - run: ${{ matrix.command }}

  commands:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - run: python -m pip install .
      - run: stagewire check examples/vllm/nvidia.yaml
      - run: kubectl-stagewire rollout --help
