run:
  eval_set: tasks.csv
  adapter: support_agent.route_message
  graders:
    - tracelens.ExactMatchGrader
  num_runs: 5
  outputs:
    results: results/results.json
    html_report: results/report.html
    trials: results/trials.json
  baseline:
    enabled: true
    file: results/baselines.json
