# Copy to .github/workflows/calibration.yml. It requires a tracelens.yaml, and traceward in your uv.lock.
# Every week it samples trials into a worksheet for a person to grade. When the grades are filled in, run:
#   tracelens reconcile --annotations review.csv
name: Judge calibration

on:
  schedule:
    - cron: "0 0 * * 0"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  sample:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false

      - uses: astral-sh/setup-uv@v10.3.2

      - run: uv sync --frozen

      - name: Run the agent and save its trials
        run: uv run --frozen tracelens run --config tracelens.yaml --no-baseline-check --save-trials trials.json

      - name: Sample trials for review
        run: uv run --frozen tracelens sample --trials trials.json --size 20 --strategy diverse --output review.csv

      - uses: actions/upload-artifact@v7
        with:
          name: human-review-worksheet
          path: review.csv
