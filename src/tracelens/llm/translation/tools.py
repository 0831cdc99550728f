"""Gives tools and their calls the names, ids and JSON arguments that every provider accepts, and restores them."""

import hashlib
import re
import secrets
from collections import defaultdict, deque
from dataclasses import replace

from tracelens.llm.codec import UntranslatableError, UntranslatableResponseError, encode_tool_arguments
from tracelens.llm.json_values import as_dict, as_str, try_parse_json
from tracelens.llm.messages import ChatRequest, ToolCallDetails, ToolCallPart, ToolResultPart
from tracelens.llm.settings import Tool

# Anthropic restricts the characters, and OpenAI the length.
_PORTABLE_ID = re.compile(r"[\w-]{1,40}", re.ASCII)
_SHORT_ID = re.compile(r"[a-zA-Z0-9]{9}")
_PORTABLE_NAME = re.compile(r"[\w-]{1,64}", re.ASCII)
_NO_DETAILS = ToolCallDetails()
_FREEFORM_FIELD = "input"
_FREEFORM_SCHEMA = {
    "type": "object",
    "properties": {_FREEFORM_FIELD: {"type": "string", "description": "The tool's whole input, as plain text."}},
    "required": [_FREEFORM_FIELD],
}


class ToolMapping:
    """Maps the tools of one request. The same history always maps to the same values, so prompt caches still hit."""

    def __init__(self, requires_short_ids: bool) -> None:
        self._id_pattern = _SHORT_ID if requires_short_ids else _PORTABLE_ID
        self._tools_by_alias: dict[str, Tool] = {}
        self._used_ids: set[str] = set()

    def convert_request(self, request: ChatRequest) -> None:
        """Rewrite the tools, calls and results of `request` for the provider."""
        settings = request.settings
        tools = [self._convert_tool(tool) for tool in settings.tools]
        required_tool = settings.required_tool
        if required_tool:
            aliases = (alias for alias, tool in self._tools_by_alias.items() if tool.name == settings.required_tool)
            required_tool = next(aliases, None)
        if settings.tool_choice == "required" and not (tools if settings.required_tool is None else required_tool):
            raise UntranslatableError("tool_choice", "it requires a tool that `tools` lacks. Add the tool.")
        request.tools = None
        request.settings = settings._replace(tools=tools, required_tool=required_tool)
        self._convert_history(request)

    def restore_call(self, call: ToolCallPart) -> ToolCallPart:
        """Return the provider's `call` with the client's tool name, and an id that is unique in the conversation."""
        if not as_str(call.name):
            raise UntranslatableResponseError("The provider sent a tool call without a name.")
        call_id = as_str(call.id)
        if not self._is_usable_id(call_id):
            call_id = f"call_{secrets.token_hex(12)}"
        self._used_ids.add(call_id)
        tool = self._tools_by_alias.get(as_str(call.name)) or Tool(as_str(call.name))
        details = ToolCallDetails(tool.namespace, tool.is_freeform, tool.is_search)
        return replace(call, id=call_id, name=tool.name, details=details)

    def _convert_tool(self, tool: Tool) -> Tool:
        alias = _create_alias(tool.name, tool.namespace)
        if alias in self._tools_by_alias:
            raise UntranslatableError("tools", f"two tools have the name {alias}. Rename one.")
        self._tools_by_alias[alias] = tool
        if alias == tool.name and not tool.is_freeform:
            return tool
        return tool._replace(name=alias, parameters=_FREEFORM_SCHEMA if tool.is_freeform else tool.parameters)

    def _convert_history(self, request: ChatRequest) -> None:
        # A queue for each of the client's ids, because some providers give all calls the same one.
        pending_ids: dict[str | None, deque[str | None]] = defaultdict(deque)
        for message in request.messages:
            for part in message.parts:
                if isinstance(part, ToolCallPart):
                    pending_ids[part.id].append(self._convert_call(part))
                elif isinstance(part, ToolResultPart) and pending_ids[part.call_id]:
                    part.call_id = pending_ids[part.call_id].popleft()

    def _convert_call(self, call: ToolCallPart) -> str:
        """Rewrite `call`, and return its new id."""
        details = call.details or _NO_DETAILS
        call.name = _create_alias(call.name or "", details.namespace)
        call.arguments = {_FREEFORM_FIELD: call.arguments} if details.is_freeform else call.arguments or {}
        call_id = call.id or ""
        while not self._is_usable_id(call_id):
            call_id = _hash_text(f"{call_id} {len(self._used_ids)}")
        self._used_ids.add(call_id)
        call.id = call_id
        return call_id

    def _is_usable_id(self, call_id: str) -> bool:
        return call_id not in self._used_ids and self._id_pattern.fullmatch(call_id) is not None


def restore_arguments(call: ToolCallPart) -> str:
    """Return the complete arguments of a restored `call` as the client expects them."""
    arguments = encode_tool_arguments(call)
    if not call.is_freeform:
        return arguments if arguments.strip() else "{}"
    text = as_dict(try_parse_json(arguments)).get(_FREEFORM_FIELD)
    return text if isinstance(text, str) else arguments


def _create_alias(name: str, namespace: str | None) -> str:
    qualified_name = f"{namespace}__{name}" if namespace else name
    if _PORTABLE_NAME.fullmatch(qualified_name):
        return qualified_name
    readable_suffix = re.sub(r"[^\w-]", "_", qualified_name[-54:], flags=re.ASCII)
    return f"{readable_suffix}_{_hash_text(qualified_name)}"


def _hash_text(text: str) -> str:
    """Return nine alphanumeric characters, the only form of id that Mistral accepts."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]
