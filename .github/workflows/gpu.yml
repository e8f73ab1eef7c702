name: GPU

# No pull_request: only those who can push to this repository may run code on its machines.
on:
  push:
    branches: ["**"]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: gpu-${{ github.ref }}
  cancel-in-progress: true

jobs:
  gpu:
    name: Tests and speed on ${{ matrix.vendor }}
    if: vars.GPU_CI == 'true'
    strategy:
      fail-fast: false
      matrix:
        vendor: ${{ fromJSON(vars.GPU_VENDORS || '["nvidia", "amd"]') }}
    runs-on: [self-hosted, linux, "${{ matrix.vendor }}"]
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: make test-gpu
        timeout-minutes: 30
      - name: Measure
        run: .venv/bin/python -m perf run --contender fuser --output "$RUNNER_TEMP/results.json"
      - name: Compare with the stored results
        run: .venv/bin/python -m perf compare perf/results "$RUNNER_TEMP/results.json" --contender fuser
      - uses: actions/upload-artifact@v5
        if: ${{ !cancelled() }}
        with:
          name: results-${{ matrix.vendor }}
          path: ${{ runner.temp }}/results.json
          if-no-files-found: ignore
