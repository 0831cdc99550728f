# Copy to .github/workflows/eval.yml and edit the five lines marked EDIT.
# It requires traceward in your uv.lock: uv add "traceward @ git+<repository>@<commit>".
# The package named tracelens on PyPI is another project.
# For the report in a pull request comment, append the job `comment` that `tracelens init` writes, with `needs: eval`.
name: Agent evaluation

# If you add a `paths` filter, include the agent's source files, or a change to them will skip the gate.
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

env:
  UV_PYTHON: "3.15" # EDIT
  EVAL_SET: eval/tasks.json # EDIT
  ADAPTER: myproject.eval.adapters.CIAgentAdapter # EDIT
  GRADER: myproject.eval.graders.CIQualityGrader # EDIT
  BASELINES: eval/baselines.json # EDIT

jobs:
  eval:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false

      - uses: astral-sh/setup-uv@v10.3.2

      - run: uv sync --frozen

      - name: Run the gate
        run: >-
          uv run --frozen tracelens run
          --eval-set "$EVAL_SET" --adapter "$ADAPTER" --graders "$GRADER"
          --num-runs 5 --max-infra-retries 2
          --baseline-check --baselines-file "$BASELINES"
          --max-increase cost=0.25 --max-increase tokens=0.25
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
