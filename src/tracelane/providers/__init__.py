"""The configured providers and deployments, and the routing of a model name to them."""
