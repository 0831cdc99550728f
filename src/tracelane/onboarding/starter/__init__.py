"""The files and dependencies that `tlane init` adds to a project."""
