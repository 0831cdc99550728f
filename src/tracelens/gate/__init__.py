"""The regression gate. Start at `decision.evaluate_gate`, which turns baselines and trials into a verdict."""
