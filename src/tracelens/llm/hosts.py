"""The providers that have an OpenAI-compatible API at one fixed URL, apart from OpenAI itself."""

from typing import NamedTuple


class Host(NamedTuple):
    base_url: str
    api_key_env: str | None


COMPATIBLE_HOSTS = {
    "cerebras": Host("https://api.cerebras.ai/v1", "CEREBRAS_API_KEY"),
    "cohere": Host("https://api.cohere.ai/compatibility/v1", "COHERE_API_KEY"),
    "deepseek": Host("https://api.deepseek.com/v1", "DEEPSEEK_API_KEY"),
    "fireworks": Host("https://api.fireworks.ai/inference/v1", "FIREWORKS_API_KEY"),
    "gemini": Host("https://generativelanguage.googleapis.com/v1beta/openai", "GEMINI_API_KEY"),
    "groq": Host("https://api.groq.com/openai/v1", "GROQ_API_KEY"),
    "mistral": Host("https://api.mistral.ai/v1", "MISTRAL_API_KEY"),
    "ollama": Host("http://127.0.0.1:11434/v1", None),
    "openrouter": Host("https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
    "perplexity": Host("https://api.perplexity.ai", "PERPLEXITY_API_KEY"),
    "together": Host("https://api.together.ai/v1", "TOGETHER_API_KEY"),
    "xai": Host("https://api.x.ai/v1", "XAI_API_KEY"),
}
