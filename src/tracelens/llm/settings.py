"""A request's tools and generation settings, independent of any provider protocol."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

from tracelens.llm.json_values import JsonObject, as_dict, as_list

THINKING_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16_384, "xhigh": 32_000, "max": 32_000}
"""The thinking tokens that correspond to each reasoning effort."""


class Tool(NamedTuple):
    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    """The JSON Schema of the arguments."""
    is_strict: bool = False
    cache_control: JsonObject | None = None
    namespace: str | None = None
    is_freeform: bool = False
    """Whether its input is any text, instead of JSON."""
    is_search: bool = False
    """Whether it is the Responses tool with which the model has the client search for more tools."""

    def add_description(self, text: str | None) -> Self:
        """Return a copy whose description ends with `text`."""
        return self._replace(description="\n\n".join(filter(None, (self.description, text))) or None)


class GenerationSettings(NamedTuple):
    tools: Sequence[Tool] = ()
    """If there are any, an encoder sends these in place of `ChatRequest.tools`."""
    tool_choice: str | None = None
    """`auto`, `none` or `required`."""
    required_tool: str | None = None
    allows_parallel_calls: bool = True
    stop_sequences: Sequence[str] = ()
    reasoning_effort: str | None = None
    """From `none` to `max`, in OpenAI's terms, which include Anthropic's."""
    thinking: JsonObject | None = None
    """Anthropic's `thinking` setting."""
    verbosity: str | None = None
    is_json_mode: bool = False
    """Whether the output must be JSON, without a schema."""
    schema_name: str | None = None
    schema_description: str | None = None
    is_schema_strict: bool = True
    cache_control: JsonObject | None = None
    """A prompt cache breakpoint at the end of the request."""
    has_prefill: bool = False
    """Whether the model must continue the last message, instead of responding to it."""
    omitted_names: Sequence[str] = ()
    """Those of the request's optional settings that no other protocol has."""

    @property
    def effective_effort(self) -> str | None:
        """The reasoning effort, for a protocol without `thinking`."""
        match self.thinking:
            case {"type": "disabled" | "between_tools"}:
                return "none"
            case {"budget_tokens": budget} if not self.reasoning_effort:
                return next((effort for effort in ("low", "medium") if budget <= THINKING_BUDGETS[effort]), "high")
        return self.reasoning_effort


DEFAULT_SETTINGS = GenerationSettings()


def iterate_subschemas(schema: Any) -> Iterator[JsonObject]:
    """Yield the JSON Schema `schema` and every schema inside it."""
    if not isinstance(schema, dict):
        return
    yield schema
    children = [schema.get("items")]
    for keyword in ("properties", "$defs", "definitions"):
        children += as_dict(schema.get(keyword)).values()
    for keyword in ("anyOf", "oneOf", "allOf", "prefixItems"):
        children += as_list(schema.get(keyword))
    for child in children:
        yield from iterate_subschemas(child)


def decode_openai_settings(body: JsonObject, output_format: JsonObject) -> GenerationSettings:
    """Return the settings that both of OpenAI's protocols express in the same way."""
    tool_choice = body.get("tool_choice")
    required_tool = None
    if isinstance(tool_choice, dict):
        required_tool = (tool_choice.get("function") or tool_choice)["name"]
        tool_choice = "required"
    # OpenAI caches without being told to. A cache key shows that the client relies on that.
    implied_cache_control = {"type": "ephemeral"} if body.get("prompt_cache_key") else None
    return GenerationSettings(
        tool_choice=tool_choice,
        required_tool=required_tool,
        allows_parallel_calls=body.get("parallel_tool_calls") is not False,
        is_json_mode=output_format.get("type") == "json_object",
        schema_name=output_format.get("name"),
        schema_description=output_format.get("description"),
        is_schema_strict=bool(output_format.get("strict")),
        cache_control=body.get("cache_control") or implied_cache_control,
    )


def decode_openai_tool(fields: JsonObject, *, is_freeform: bool) -> Tool:
    tool = Tool(fields.get("name", ""), fields.get("description"), fields.get("parameters"), bool(fields.get("strict")))
    if not is_freeform:
        return tool
    input_format = as_dict(fields.get("format"))
    grammar = as_dict(input_format.get("grammar")) or input_format
    if grammar.get("definition"):
        tool = tool.add_description(f"The input must match this {grammar['syntax']} grammar:\n{grammar['definition']}")
    return tool._replace(is_freeform=True)
