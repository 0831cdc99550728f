# Pass the data file with --eval-set. See replay.py for its source.
run:
  input_field: question
  adapter: replay.Replay
  graders:
    - replay.FinalAnswer
  outputs:
    results: results/results.json
    html_report: results/report.html
    trials: results/trials.json
  baseline:
    enabled: true
    file: results/baselines.json
