"""Gateway API keys: authentication, rate limits, budgets and console sessions."""
