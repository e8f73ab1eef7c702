name: CPU

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: cpu-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tests:
    name: Lint, tests, the wheel and the simulator
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    env:
      JOBS: 4
      # Only the simulator's environment needs the gigabytes of CUDA that the default build brings.
      TORCH: torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - name: Let the runner's Chromium start its sandbox
        run: chromium --version && sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run
