"""Explains why a LiteLLM setting was not translated, and what to use instead."""

from fnmatch import fnmatchcase

from tracelane.onboarding.litellm.config_reader import ConfigNode

# The first matching pattern applies.
_REASONS_BY_KEY_PATTERN = {
    "*guardrails": "the gateway runs no guardrails, so these checks will not be made",
    "environment_variables.*": "set it where the gateway runs, if a model needs it",
    "general_settings.master_key": "set TRACELANE_MASTER_KEY where the gateway runs",
    "general_settings.database_url": "the gateway has its own database. Create new API keys with `tlane key create`",
    "*.rate_limit_policy": "limit each key with `tlane key create --rate-limit`",
    "*.max_budget": "give each key a budget with `tlane key create --budget`",
    "*_settings.*callback*": "the gateway records each call itself, and sends it nowhere else",
    "*_fallbacks": "the gateway falls back when a provider fails, and not when it rejects a request",
    "*.drop_params": "a field that the provider's protocol lacks gets status 400, and is never dropped",
    "*.routing_strategy": "the gateway selects deployments by weighted round robin",
    "*.stream_timeout": "`timeout` is an idle timeout, which also applies to streams",
    "*.litellm_params.aws_*": "the gateway authenticates to Bedrock with an API key, not with AWS credentials",
    "*.litellm_params.*": "the gateway adds nothing to a request, so a parameter or header must come from the client",
}


def get_skip_reason(node: ConfigNode) -> str:
    if node.skip_reason:
        return node.skip_reason
    for pattern, reason in _REASONS_BY_KEY_PATTERN.items():
        if fnmatchcase(node.key_path, pattern):
            return reason
    return "the gateway has no such setting"
