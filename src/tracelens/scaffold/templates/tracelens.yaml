# Paths are relative to this file. Flags override it: see `tracelens run --help`.
run:
  eval_set: eval/tasks.json
  adapter: eval.adapter.Agent
  graders:
    - eval.grader.Answer
  num_runs: 5
  adaptive: true # repeat tasks only while the verdict is in doubt
  timeout: 120
  max_infra_retries: 2
  outputs:
    results: eval/results/results.json
    report: eval/results/report.md
    html_report: eval/results/report.html
    trials: eval/results/trials.json
  baseline:
    enabled: true
    file: eval/baselines.json
    fail_on_regression: moderate
    max_increase: # block a confirmed rise past these fractions, once the agent's model calls are recorded
      cost: 0.25
      tokens: 0.25
