"""Promotion and rollback of prompt versions, gated by eval runs."""
