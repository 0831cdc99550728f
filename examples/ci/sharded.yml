# Splits one run over four machines. Copy to .github/workflows/eval.yml, and make `gate` a required check.
# It requires traceward in your uv.lock, as eval.yml does, and a tracelens.yaml with the gate's settings.
# For the report in a pull request comment, append the job `comment` that `tracelens init` writes, with `needs: gate`.
name: Agent evaluation

on:
  pull_request:
    branches: [main]
  merge_group:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  shard:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        index: [1, 2, 3, 4]
    env:
      INDEX: ${{ matrix.index }}
      COUNT: ${{ strategy.job-total }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false

      - uses: astral-sh/setup-uv@v10.3.2

      - name: Run this shard's trials
        run: >-
          uv run --frozen tracelens run --config tracelens.yaml
          --shard "$INDEX/$COUNT" --save-trials "shards/$INDEX.json"

      - uses: actions/upload-artifact@v7
        with:
          name: shard-${{ matrix.index }}
          path: shards/
          overwrite: true

  gate:
    needs: shard
    # GitHub counts a skipped job as a success, so this job also runs after a shard fails. The merge then fails.
    if: always()
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false

      - uses: astral-sh/setup-uv@v10.3.2

      - uses: actions/download-artifact@v8
        with:
          pattern: shard-*
          path: shards/
          merge-multiple: true

      - name: Merge the shards and run the gate
        run: >-
          uv run --frozen tracelens merge shards/*.json --config tracelens.yaml --baseline-check
          --output results/results.json --save-trials results/trials.json
          --report results/report.md --html-report results/report.html

      - name: Add the report to the job summary
        if: always() && hashFiles('results/report.md') != ''
        run: cat results/report.md >> "$GITHUB_STEP_SUMMARY"

      - name: Upload the results
        if: always()
        uses: actions/upload-artifact@v7
        with:
          name: tracelens-results
          path: results/
          if-no-files-found: ignore
          overwrite: true
