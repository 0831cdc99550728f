"""Distinguishes infrastructure errors, such as a provider outage, from failures of the agent.

Libraries are matched by name, so that none has to be imported.
"""

import re
import sys
from collections.abc import Mapping, Sequence
from json import JSONDecodeError
from socket import gaierror
from traceback import walk_tb
from types import FrameType

from tracelens.core.outages import (
    PROVIDER_OUTAGE_STATUSES,
    PROXY_ERROR_STATUSES,
    TRANSIENT_STATUSES,
    is_outage_body,
    is_outage_code,
)
from tracelens.core.trial import InfraError, ServerError

ExceptionTypes = tuple[type[BaseException], ...]

DEFAULT_INFRA_EXCEPTION_TYPES: ExceptionTypes = (InfraError, MemoryError, ConnectionError)

_HTTP_CLIENT_MODULE = re.compile(r"(aiohttp|anyio|httpcore\d*|httpx\d*|requests|urllib\d*)(\.|$)")
_MODEL_SDK_MODULE = re.compile(
    r"(anthropic|botocore|claude_agent_sdk|cohere|google\.genai|groq|litellm|mistralai|ollama|openai"
    r"|agents\.exceptions|langchain_core\.exceptions|langchain_\w+\.chat_models"
    r"|pydantic_ai\.(exceptions|models))(\.|$)"
)
_CONNECTION_ERROR_NAMES = frozenset(
    {
        "ClientConnectionError",
        "ClientPayloadError",
        "ConnectError",
        "ConnectTimeout",
        "ConnectionError",
        "ReadError",
        "RemoteProtocolError",
    }
)
_DISCONNECT_ERROR_NAMES = frozenset({"ClientPayloadError", "RemoteProtocolError", "ServerDisconnectedError"})
# Only from a model SDK: a timeout of the agent's own tool is the agent's failure.
_PROVIDER_ERROR_NAMES = _CONNECTION_ERROR_NAMES | {
    "APIConnectionError",
    "ConnectionClosedError",
    "IncompleteStreamError",
    "ModelConnectionError",
    "ModelEmptyResponseError",
    "ModelRateLimitError",
    "ModelRequestTimeout",
    "ModelServerError",
    "ModelTimeoutError",
    "ModelUnavailableError",
    "OpenAIResponsesServerError",
    "OpenAIStreamServerError",
    "ProtocolError",
    "ReadTimeout",
    "ReadTimeoutError",
    "ResponseStreamingError",
    "WriteError",
    "WriteTimeout",
}
# A rejected key or an exhausted balance is no evidence about the agent's quality.
_PROVIDER_ERROR_STATUSES = PROVIDER_OUTAGE_STATUSES | {401, 402}
_STATUS_ATTRIBUTES = ("status_code", "status", "code", "api_error_status")
# The OpenAI Agents SDK has the code of a failed response only in its message.
_TERMINAL_EVENT_CODE = re.compile(r"Responses stream ended with terminal event .*?\bcode='?(\w+)")
_PROGRAMMING_ERROR_TYPES = (AttributeError, LookupError, TypeError, ValueError)
_MAX_CHAIN_DEPTH = 50
# In the OpenAI, Anthropic and Groq SDKs.
_BACKOFF_FUNCTION_NAME = "_sleep_for_retry"


def is_infra_error(error: BaseException, infra_exception_types: ExceptionTypes) -> bool:
    """Return whether `error` is one of `infra_exception_types`, or is or was caused by an outage.

    `__context__` is ignored: an exception that a handler raises without `from` is a bug in that handler.
    """
    if isinstance(error, BaseExceptionGroup):
        return all(is_infra_error(member, infra_exception_types) for member in error.exceptions)
    return isinstance(error, infra_exception_types) or _is_caused_by_outage(error, depth=0)


def is_server_error(error: BaseException | None, infra_exception_types: ExceptionTypes, depth: int = 0) -> bool:
    """Return whether the infrastructure error `error` may be a crash of a server that is part of the agent."""
    if error is None or depth > _MAX_CHAIN_DEPTH:
        return False
    if isinstance(error, BaseExceptionGroup):
        return any(is_server_error(member, infra_exception_types, depth + 1) for member in error.exceptions)
    if isinstance(error, (InfraError, *infra_exception_types)) or _is_provider_error(error):
        return isinstance(error, ServerError)
    if class_names := _get_class_names(error, _HTTP_CLIENT_MODULE):
        return _get_status(error) in PROXY_ERROR_STATUSES or not class_names.isdisjoint(_DISCONNECT_ERROR_NAMES)
    return is_server_error(error.__cause__, infra_exception_types, depth + 1)


def find_model_request_frames(stack: Sequence[FrameType]) -> list[FrameType]:
    """Return the frames of the model SDK's module that waits on its provider in `stack`, which is innermost first."""
    is_in_http_client = False
    for frame in stack:
        module_name = _get_module_name(frame)
        if _HTTP_CLIENT_MODULE.match(module_name):
            is_in_http_client = True
        elif not _is_standard_library(module_name):
            # The Claude Agent SDK waits on a whole agent, not on one model call.
            is_model_sdk = _MODEL_SDK_MODULE.match(module_name) and not module_name.startswith("claude_agent_sdk")
            if is_model_sdk and (is_in_http_client or frame.f_code.co_name == _BACKOFF_FUNCTION_NAME):
                return [caller for caller in stack if caller.f_globals is frame.f_globals]
            break
    return []


def _is_caused_by_outage(error: BaseException | None, depth: int) -> bool:
    if error is None or depth > _MAX_CHAIN_DEPTH:  # a chain can be cyclic
        return False
    if isinstance(error, BaseExceptionGroup):
        return all(_is_caused_by_outage(member, depth + 1) for member in error.exceptions)
    if isinstance(error, InfraError) or _is_transient_http_error(error) or _is_provider_error(error):
        return True
    return _is_caused_by_outage(error.__cause__, depth + 1)


def _is_transient_http_error(error: BaseException) -> bool:
    """Return whether an HTTP client raised `error` for a failure that is transient whichever server it called."""
    class_names = _get_class_names(error, _HTTP_CLIENT_MODULE)
    if not class_names:
        return False
    return (
        not class_names.isdisjoint(_CONNECTION_ERROR_NAMES)
        or _get_status(error) in TRANSIENT_STATUSES
        or isinstance(getattr(error, "reason", None), ConnectionError | gaierror)
    )


def _is_provider_error(error: BaseException) -> bool:
    """Return whether a model SDK raised `error`, or let it propagate, for a failure of its provider."""
    class_names = _get_class_names(error, _MODEL_SDK_MODULE)
    if not class_names:
        if not _is_raised_in_model_sdk(error):
            return False
        class_names = _get_class_names(error, _HTTP_CLIENT_MODULE)
    if _is_litellm_wrapper_of_programming_error(error):
        return False
    if not class_names.isdisjoint(_PROVIDER_ERROR_NAMES) or is_outage_code(_get_aws_error_code(error)):
        return True
    status = _get_status(error)
    if status is not None and status >= 400:
        return status in _PROVIDER_ERROR_STATUSES
    return _has_outage_code(error)


def _has_outage_code(error: BaseException) -> bool:
    """Return whether `error`, from a response or a stream with a success status, has the code of an outage."""
    if is_outage_body(getattr(error, "body", None)):
        return True
    argument = error.args[0] if error.args else None
    if isinstance(argument, str):
        match = _TERMINAL_EVENT_CODE.match(argument)
        return match is not None and is_outage_code(match[1])
    # LangChain raises a `ValueError` whose argument is the provider's error object.
    return is_outage_body(argument) or is_outage_code(getattr(argument, "code", None))


def _get_class_names(error: BaseException, module_pattern: re.Pattern[str]) -> set[str]:
    return {base.__name__ for base in type(error).__mro__ if module_pattern.match(base.__module__)}


def _get_status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, Mapping):  # botocore
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        return status if isinstance(status, int) else None
    for source in (error, response):
        for attribute_name in _STATUS_ATTRIBUTES:
            status = getattr(source, attribute_name, None)
            if isinstance(status, int):
                return status
    return None


def _get_aws_error_code(error: BaseException) -> object:
    """AWS throttles some APIs with the status 400, so its code takes precedence over the status."""
    response = getattr(error, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, Mapping) else None


def _list_traceback_modules(error: BaseException) -> list[str]:
    """Return the module of each frame, from the one that caught `error` to the one that raised it."""
    return [_get_module_name(frame) for frame, _ in walk_tb(error.__traceback__)]


def _get_module_name(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_standard_library(module_name: str) -> bool:
    return module_name.partition(".")[0] in sys.stdlib_module_names


def _is_raised_in_model_sdk(error: BaseException) -> bool:
    """Return whether a model SDK raised `error` or sent the request that did, with no tool of the agent in between."""
    for module_name in reversed(_list_traceback_modules(error)):
        if not _is_standard_library(module_name) and not _HTTP_CLIENT_MODULE.match(module_name):
            return _MODEL_SDK_MODULE.match(module_name) is not None
    return False


def _is_litellm_wrapper_of_programming_error(error: BaseException) -> bool:
    """LiteLLM reports every unknown exception, such as that for a malformed argument, as a connection error or 500."""
    original_error = error
    for _ in range(_MAX_CHAIN_DEPTH):
        if not type(original_error).__module__.startswith("litellm.") or original_error.__context__ is None:
            break
        original_error = original_error.__context__
    if original_error is error or isinstance(original_error, JSONDecodeError):
        return False
    # The context may also be an exception that the agent was handling when it called LiteLLM.
    module_names = _list_traceback_modules(original_error)
    is_caught_by_litellm = bool(module_names) and module_names[0].startswith("litellm.")
    return is_caught_by_litellm and isinstance(original_error, _PROGRAMMING_ERROR_TYPES)
