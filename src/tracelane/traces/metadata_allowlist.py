"""The attributes and span names that are stored under `trace_content: false`."""

import fnmatch
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from tracelens.core.span_attributes import SESSION_ATTRIBUTES, USER_ATTRIBUTES

_METADATA_ATTRIBUTES_BY_NAMESPACE = {
    "gen_ai": """
        operation.name provider.name system conversation.id agent.id agent.name agent.version workflow.name
        data_source.id prompt.name prompt.version tool.name tool.type tool.call.id output.type usage.*
        embeddings.dimension.count evaluation.name evaluation.score.value completion.*.finish_reason
        request.model request.max_tokens request.temperature request.top_p request.top_k request.seed request.stream
        request.frequency_penalty request.presence_penalty request.choice.count request.encoding_formats
        request.reasoning.level request.service_tier response.service_tier response.id response.model
        response.finish_reasons response.time_to_first_chunk openai.*.service_tier
    """,
    "openai": "api.type request.service_tier response.service_tier response.system_fingerprint",
    # OpenInference and OpenLLMetry
    "openinference": "span.kind project.name",
    "llm": """
        model_name request.model_name response.model_name provider system finish_reason token_count.* cost.* usage.*
        request.type is_streaming prompt_template.version
    """,
    "embedding": "model_name",
    "reranker": "model_name top_k",
    "tool": "name id",
    "tool_call": "id",
    "agent": "name",
    "graph": "node.id node.name node.parent_id",
    "input": "mime_type",
    "output": "mime_type",
    "traceloop": "span.kind workflow.name entity.name",
    # The Vercel AI SDK
    "ai": """
        operationId model.id model.provider usage.* toolCall.name toolCall.id telemetry.functionId response.id
        response.model response.finishReason response.msToFirstChunk response.msToFinish
    """,
    # OpenTelemetry's general conventions. URLs, queries and command lines can contain user input.
    "error": "type",
    "exception": "type escaped",
    "http": "request.method response.status_code route method status_code",
    "server": "address port",
    "rpc": "system system.name service method",
    "db": "system system.name operation.name collection.name",
    "mcp": "method.name protocol.version",
    "code": "function.name file.path line.number",
    "service": "name namespace version instance.id",
    "deployment": "environment environment.name",
    "telemetry": "sdk.* distro.*",
    "cloud": "provider platform region availability_zone",
    "k8s": "cluster.name namespace.name deployment.name pod.name",
    "host": "name arch",
    "process": "pid runtime.name runtime.version",
    "tracelane": "*",
}
_METADATA_ATTRIBUTES = [
    f"{namespace}.{name}" for namespace, names in _METADATA_ATTRIBUTES_BY_NAMESPACE.items() for name in names.split()
]
_SPAN_NAME_ENTRY = "span.name"
_MAX_NAME_LENGTH = 256
# The span and event names that conventions and instrumentors define.
_STANDARD_OPERATION = re.compile(
    r"""
    chat | text_completion | generate_content | embeddings | retrieval | exception
    | (create|invoke)_(agent|workflow) | execute_(tool|task) | ChatCompletion | CreateEmbeddings | Messages | Response
    | gen_ai\.(choice | (system|user|assistant|tool)\.message | client\.inference\.operation\.details)
    | ai\.(toolCall | (generate|stream)(Text|Object)(\.do(Generate|Stream))? | embed(Many)?(\.doEmbed)?)
    """,
    re.VERBOSE,
)
_OPERATION_ATTRIBUTES = (
    "gen_ai.operation.name",
    "openinference.span.kind",
    "ai.operationId",
    "traceloop.span.kind",
    "llm.request.type",
    "http.request.method",
    "http.method",
    "rpc.method",
    "mcp.method.name",
    "db.operation.name",
    "code.function.name",
)
_TARGET_ATTRIBUTES = (
    "gen_ai.tool.name",
    "tool.name",
    "gen_ai.request.model",
    "llm.model_name",
    "gen_ai.agent.name",
    "agent.name",
    "traceloop.entity.name",
    "http.route",
)


class MetadataAllowlist:
    """The built-in metadata attributes, and those that match `extra_patterns`, in which `*` is a wildcard."""

    def __init__(self, extra_patterns: Iterable[str]) -> None:
        patterns = [*_METADATA_ATTRIBUTES, *SESSION_ATTRIBUTES, *USER_ATTRIBUTES, *extra_patterns]
        self._match_name = lru_cache(maxsize=4096)(re.compile("|".join(map(fnmatch.translate, patterns))).match)

    def filter_attributes(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: value
            for name, value in attributes.items()
            if len(name) <= _MAX_NAME_LENGTH and self._match_name(name)
        }

    def filter_name(self, name: str, metadata: Mapping[str, Any]) -> str:
        """Return the span or event name `name`, or a name built from `metadata` if `name` could contain a prompt.

        A name is retained if it is a standard operation or a value of `metadata`, optionally followed by another such
        value, as in `chat gpt-5`.
        """
        operation, _, target = name.partition(" ")
        values = metadata.values()
        is_known_operation = _STANDARD_OPERATION.fullmatch(operation) or operation in values
        if (
            (is_known_operation and (not target or target in values))
            or name in values
            or self._match_name(_SPAN_NAME_ENTRY)
        ):
            return name
        operation = next((metadata[key] for key in _OPERATION_ATTRIBUTES if key in metadata), "[redacted]")
        target = next((metadata[key] for key in _TARGET_ATTRIBUTES if key in metadata), "")
        return f"{operation} {target}".strip()
