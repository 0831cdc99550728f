"""Translation of a LiteLLM proxy config into tracelane.yaml. Start at `translation.translate_config`."""
