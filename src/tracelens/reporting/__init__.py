"""Rendering of results as terminal text, Markdown, HTML and JUnit XML."""
