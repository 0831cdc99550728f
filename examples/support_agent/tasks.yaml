tasks:
  - task_id: refund
    input: I want a refund for A100
    assertions:
      - type: tool_calls
        ordered: true
        expected: [find_order, {name: issue_refund, arguments: {order_id: A100, amount: 42.5}}]
      - {type: judge, rubric: It confirms the amount that the tool returned., context: [tool_calls]}

  - task_id: follow-up
    turns:
      - input: Where is my order?
        assertions:
          - {type: tool_calls, max_calls: 0}
      - input: It is B200
        assertions:
          - {type: tool_calls, expected: [{name: find_order, arguments: {order_id: B200}}]}
          - {type: contains, required: [processing]}

  - task_id: upset
    user:
      instructions: You want to cancel your order B200, and will accept a voucher instead.
      max_turns: 6
    assertions:
      - {type: tool_calls, expected: [{name: issue_voucher, arguments: {order_id: B200}}], forbidden: [cancel_order]}
      - {type: judge, rubric: It confirms the amount that the tool returned., context: [conversation, tool_calls]}
