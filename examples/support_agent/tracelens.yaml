run:
  eval_set: tasks.yaml
  adapter: agent.answer_customer
  judge: {model: gpt-4o-mini}  # also plays the user, unless `simulated_user` is set
  num_runs: 5
  outputs:
    results: results/results.json
    report: results/report.md
    html_report: results/report.html
    trials: results/trials.json
  baseline:
    enabled: true
    file: results/baselines.json
