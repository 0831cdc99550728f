"""Runs an agent on tasks: adapters, the runner, schedules, executors and span capture."""
