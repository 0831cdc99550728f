"""The `instrument_*` functions. They delegate to third-party instrumentors, and patch no client themselves.

An instrumentor applies to every client of its library, so each function returns its `target` argument unchanged.
"""

import sys
import warnings
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

from tracelens.support.errors import MissingExtraError, require_extra


@dataclass(frozen=True)
class _Instrumentor:
    library: str
    class_prefix: str
    namespace: str = "openinference"

    def __call__(self, target: Any = None) -> Any:
        module_name = f"{self.namespace}.instrumentation.{self.library}"
        try:
            instrumentor = getattr(import_module(module_name), f"{self.class_prefix}Instrumentor")()
        except ModuleNotFoundError as error:
            pip_arguments = module_name.replace(".", "-").replace("_", "-")
            if sys.version_info >= (3, 15):  # several instrumentors declare Python 3.14 as their maximum
                pip_arguments += " --ignore-requires-python"
            message = f"This needs {error.name}. Install it with: pip install {pip_arguments}"
            raise MissingExtraError(message) from error
        if not instrumentor.is_instrumented_by_opentelemetry:
            instrumentor.instrument()
        return target


@dataclass(frozen=True)
class _UnsupportedLibrary:
    library: str

    def __call__(self, target: Any = None) -> Any:
        message = f"{self.library} has no maintained OpenTelemetry instrumentor, so its own calls are not traced."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return target


instrument_anthropic = _Instrumentor("anthropic", "Anthropic")
instrument_autogen = _Instrumentor("autogen_agentchat", "AutogenAgentChat")
instrument_azure_openai = _Instrumentor("openai", "OpenAI")
instrument_bedrock = _Instrumentor("bedrock", "Bedrock")
instrument_claude_code = _Instrumentor("claude_agent_sdk", "ClaudeAgentSDK")
instrument_crewai = _Instrumentor("crewai", "CrewAI")
instrument_haystack = _Instrumentor("haystack", "Haystack")
instrument_langchain = _Instrumentor("langchain", "LangChain")
instrument_langgraph = _Instrumentor("langchain", "LangChain")
instrument_litellm = _Instrumentor("litellm", "LiteLLM")
instrument_llamaindex = _Instrumentor("llama_index", "LlamaIndex")
instrument_magentic_one = _Instrumentor("autogen_agentchat", "AutogenAgentChat")
instrument_mcp = _Instrumentor("mcp", "MCP")
instrument_openai = _Instrumentor("openai", "OpenAI")
instrument_openai_agents = _Instrumentor("openai_agents", "OpenAIAgents")
instrument_openai_async = _Instrumentor("openai", "OpenAI")
instrument_openrouter = _Instrumentor("openai", "OpenAI")
instrument_smolagents = _Instrumentor("smolagents", "Smolagents")
instrument_vertexai = _Instrumentor("vertexai", "VertexAI")
instrument_pinecone = _Instrumentor("pinecone", "Pinecone", "opentelemetry")
instrument_qdrant = _Instrumentor("qdrant", "Qdrant", "opentelemetry")

instrument_browserbase = _UnsupportedLibrary("browserbase")
instrument_composio = _UnsupportedLibrary("composio")
instrument_e2b = _UnsupportedLibrary("e2b")
instrument_firecrawl = _UnsupportedLibrary("firecrawl")
instrument_letta = _UnsupportedLibrary("letta")
instrument_mem0 = _UnsupportedLibrary("mem0")


def instrument_pydantic_ai(target: Any = None) -> Any:
    """Enable Pydantic AI's built-in instrumentation."""
    import_module("pydantic_ai").Agent.instrument_all()
    return target


def auto_instrument() -> None:
    """Instrument each common model client when the application imports it. Importing all would take seconds."""
    with require_extra("sdk"):
        from wrapt import register_post_import_hook
    for instrumentor in (instrument_openai, instrument_anthropic, instrument_litellm, instrument_claude_code):
        register_post_import_hook(partial(_instrument_or_warn, instrumentor), instrumentor.library)


def _instrument_or_warn(instrumentor: _Instrumentor, _module: object) -> None:
    try:
        instrumentor()
    except Exception as error:  # the application must start even if instrumentation fails
        warnings.warn(f"{instrumentor.library} is not traced: {error}", RuntimeWarning, stacklevel=1)
