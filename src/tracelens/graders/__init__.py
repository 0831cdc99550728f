"""The built-in graders, and the registry that builds them from descriptions."""
