"""The changes without which a provider would reject a request. Each is reported by the name of its setting."""

import json
from copy import deepcopy
from dataclasses import dataclass, replace

from tracelens.llm.anthropic_messages import AnthropicMessagesCodec
from tracelens.llm.codec import Codec, UntranslatableError
from tracelens.llm.json_values import JsonObject, as_dict, as_dict_list, as_str
from tracelens.llm.messages import ChatRequest, ReasoningPart, TextPart
from tracelens.llm.settings import iterate_subschemas

_NEAREST_EFFORTS = {"max": "xhigh", "xhigh": "high", "none": "low", "minimal": "low"}
_OPENAI_ONLY_SAMPLING_DEFAULTS = {"seed": None, "frequency_penalty": 0, "presence_penalty": 0}
_JSON_INSTRUCTION = "Respond with one valid JSON object, without a code fence or any other text."
_VERBOSITY_INSTRUCTIONS = {"low": "Keep your responses concise.", "high": "Give thorough and detailed responses."}
# Anthropic rejects these in a schema that it enforces.
_UNENFORCEABLE_KEYWORDS = frozenset(
    {
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
        *("minLength", "maxLength", "maxItems", "uniqueItems", "minProperties", "maxProperties", "propertyNames"),
    }
)
_ENFORCEABLE_FORMATS = ("date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid")


@dataclass(frozen=True, slots=True)
class TranslationOptions:
    """What a translation must know about the deployment."""

    model: str
    default_max_tokens: int = 32_000
    """For Anthropic's API, which requires a limit, if the request has none."""
    use_max_completion_tokens: bool = False
    accepts_stream_options: bool = True
    accepts_verbosity: bool = True
    accepts_effort: bool = True
    rejected_efforts: frozenset[str] = frozenset()
    """The values of `reasoning_effort` that the model lacks."""
    max_output_tokens: int | None = None
    """The model's own maximum, to which a higher limit is lowered."""
    remaining_context_tokens: int | None = None
    """What the context window leaves for the output."""
    accepts_schemas: bool = True
    """Whether the provider can enforce the request's JSON Schemas."""
    accepts_reasoning: bool = True
    """Whether the provider accepts the reasoning of the request's earlier turns."""
    requires_short_call_ids: bool = False
    required_signature: str | None = None
    """That of the empty reasoning which the provider needs before a tool call that another model made."""

    def select_reusable(self) -> TranslationOptions:
        """Return these options without those that depend on one request's content."""
        return replace(self, remaining_context_tokens=None, accepts_schemas=True, accepts_reasoning=True)


def adjust_request(request: ChatRequest, provider_codec: Codec, options: TranslationOptions) -> set[str]:
    """Change `request` to what the provider accepts, and return the names of the changed settings."""
    is_anthropic = isinstance(provider_codec, AnthropicMessagesCodec)
    names = {*request.settings.omitted_names, *_adjust_token_limit(request, options, is_anthropic)}
    names |= _adjust_effort(request, options)
    if is_anthropic or not options.accepts_verbosity:
        names |= _replace_verbosity(request)
    if is_anthropic:
        _restrict_sampling(request)
        names |= _adjust_output_format(request, options) | _adjust_tools(request, options)
    if not options.accepts_reasoning:
        names.add("reasoning")
        for message in request.messages:
            message.parts = [part for part in message.parts if not isinstance(part, ReasoningPart)]
    if options.required_signature:
        _add_empty_reasoning(request, options.required_signature)
    return names


def list_unencoded_settings(request: ChatRequest, provider_codec: Codec, provider_body: JsonObject) -> set[str]:
    """Return the names of the settings of `request` that the encoder had to omit from `provider_body`."""
    settings = request.settings
    if isinstance(provider_codec, AnthropicMessagesCodec):
        requests_thinking = settings.thinking or settings.reasoning_effort
        return {"thinking"} if requests_thinking and "thinking" not in provider_body else set()
    functions = [tool["function"] for tool in as_dict_list(provider_body.get("tools"))]
    json_schema = as_dict(as_dict(provider_body.get("response_format")).get("json_schema"))
    requested_count = sum(tool.is_strict for tool in settings.tools) + bool(json_schema and settings.is_schema_strict)
    encoded_count = sum(bool(fields.get("strict")) for fields in (*functions, json_schema))
    return {"strict"} if encoded_count < requested_count else set()


def _add_empty_reasoning(request: ChatRequest, signature: str) -> None:
    for message in request.messages:
        if message.tool_calls:  # first, so that the model's own reasoning takes precedence
            message.parts.insert(0, ReasoningPart("", signature))


def _adjust_token_limit(request: ChatRequest, options: TranslationOptions, is_required: bool) -> set[str]:
    requested_limit = token_limit = request.parameters.max_output_tokens
    if token_limit is None and is_required:
        token_limit = options.default_max_tokens + as_dict(request.settings.thinking).get("budget_tokens", 0)
    if token_limit:
        token_limit = min(filter(None, (token_limit, options.max_output_tokens, options.remaining_context_tokens)))
    request.parameters = replace(request.parameters, max_output_tokens=token_limit)
    return set() if requested_limit in (None, token_limit) else {"max_tokens"}


def _adjust_effort(request: ChatRequest, options: TranslationOptions) -> set[str]:
    requested_effort = request.settings.effective_effort
    effort = requested_effort if options.accepts_effort else None
    while effort in options.rejected_efforts:
        effort = _NEAREST_EFFORTS.get(effort)
    if effort == requested_effort:
        return set()
    request.settings = request.settings._replace(reasoning_effort=effort, thinking=None)
    return {"reasoning_effort"}


def _replace_verbosity(request: ChatRequest) -> set[str]:
    instruction = _VERBOSITY_INSTRUCTIONS.get(request.settings.verbosity or "")
    if request.settings.verbosity:
        request.settings = request.settings._replace(verbosity=None)
    if instruction is None:
        return set()
    request.system.append(TextPart(instruction))
    return {"verbosity"}


def _restrict_sampling(request: ChatRequest) -> None:
    """Remove the sampling fields that Anthropic lacks. Raise `UntranslatableError` if one would have an effect."""
    sampling = dict(request.parameters.sampling)
    for name, default in _OPENAI_ONLY_SAMPLING_DEFAULTS.items():
        if sampling.pop(name, default) != default:
            raise UntranslatableError(name, "Anthropic's protocol has no equivalent. Remove it.")
    if (temperature := sampling.get("temperature", 1)) > 1:
        raise UntranslatableError("temperature", f"Anthropic's protocol takes at most 1, got {temperature}. Lower it.")
    request.parameters = replace(request.parameters, sampling=sampling)


def _adjust_output_format(request: ChatRequest, options: TranslationOptions) -> set[str]:
    schema = request.response_schema
    if request.settings.is_json_mode:
        request.system.append(TextPart(_JSON_INSTRUCTION))
        return {"response_format"}
    if schema is None:
        return set()
    if not (options.accepts_schemas or request.settings.is_schema_strict):
        request.system.append(TextPart(f"{_JSON_INSTRUCTION} It must match this JSON Schema:\n{json.dumps(schema)}"))
        request.response_schema = None
        return {"response_format"}
    request.response_schema = _describe_unenforceable_keywords(schema)
    return set() if request.response_schema == schema else {"response_format"}


def _adjust_tools(request: ChatRequest, options: TranslationOptions) -> set[str]:
    tools = []
    for tool in request.settings.tools:
        if tool.is_strict and not options.accepts_schemas:
            tools.append(tool._replace(is_strict=False))
        elif tool.is_strict and tool.parameters:
            tools.append(tool._replace(parameters=_describe_unenforceable_keywords(tool.parameters)))
        else:
            tools.append(tool)
    if tools == list(request.settings.tools):
        return set()
    request.settings = request.settings._replace(tools=tools)
    return {"strict"}


def _describe_unenforceable_keywords(schema: JsonObject) -> JsonObject:
    """Return a copy of `schema` with those keywords in the descriptions, where the model still reads them."""
    accepted_schema = deepcopy(schema)
    for subschema in iterate_subschemas(accepted_schema):
        if "oneOf" in subschema and "anyOf" not in subschema:
            subschema["anyOf"] = subschema.pop("oneOf")
        names = [name for name, value in subschema.items() if not _is_enforceable(name, value)]
        if names:
            constraints = json.dumps({name: subschema.pop(name) for name in names})
            subschema["description"] = f"{as_str(subschema.get('description'))}\n\n{constraints}".lstrip()
    return accepted_schema


def _is_enforceable(keyword: str, value: object) -> bool:
    if keyword == "format":
        return value in _ENFORCEABLE_FORMATS
    return value in (0, 1) if keyword == "minItems" else keyword not in _UNENFORCEABLE_KEYWORDS
