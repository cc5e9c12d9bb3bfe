name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # Lint, every test that needs no device (Triton's ahead-of-time compiles and interpreter among them), the oldest
  # and newest Triton, and the wheel.
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run

  # A job for a label that no runner has would wait for a day, so the repository variable ROWS names the rows that
  # have one, as in "cpu sm90". Pull requests may hold a stranger's code, and get no self-hosted runner.
  plan:
    runs-on: ubuntu-latest
    outputs:
      rows: ${{ steps.rows.outputs.rows }}
    steps:
      - uses: actions/checkout@v4
      - id: rows
        env:
          ROWS: ${{ github.event_name != 'pull_request' && vars.ROWS || 'cpu' }}
        run: |
          rows=$(jq -c --arg rows "$ROWS" \
            '. as $matrix | [$rows | scan("[^ ,]+") | {name: ., runner: ($matrix[.].runner // error("no row " + .))}]' \
            ci/matrix.json)
          echo "rows=$rows" >> "$GITHUB_OUTPUT"

  row:
    needs: plan
    name: ${{ matrix.row.name }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.rows) }}
    runs-on: ${{ matrix.row.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - if: matrix.row.name == 'cpu'
        run: |
          source scripts/environment.sh
          python ci/run_row.py cpu --no-tests
      # These runners bring their own torch, Triton and vendor packages, and the test tools.
      - if: matrix.row.name != 'cpu'
        env:
          ROW: ${{ matrix.row.name }}
        run: |
          python setup.py build_ext --inplace
          python ci/run_row.py "$ROW"
