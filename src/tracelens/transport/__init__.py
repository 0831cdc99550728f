"""JSON over HTTP, with no knowledge of models."""
