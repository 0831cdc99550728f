run:
  eval_set: tasks.csv
  adapter: agent.answer_question
  graders:
    - type: judge
      model: gpt-4o-mini
      max_tokens: 300
      rubric: The answer agrees with the reference answer.
    - type: event_chain
      id: called_a_model
      expected_events: [{event_id: model, match_type: step_type, step_type: llm_call}]
  num_runs: 2
  outputs:
    results: results/results.json
    trials: results/trials.json
