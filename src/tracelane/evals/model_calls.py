"""Makes an eval's model calls through the proxy, so that they are routed, charged and recorded like any other."""

import asyncio
from http import HTTPStatus

from tracelane.conventions import PROMPT_HEADER, SESSION_ID_HEADER
from tracelane.errors import GatewayError
from tracelane.evals.ipc import EVAL_SESSION_PREFIX, ModelCallRequest, ModelCallResponse
from tracelane.keys.keyring import Keyring
from tracelane.providers.endpoints import CHAT_COMPLETIONS, EMBEDDINGS
from tracelane.proxy.context import FinishedCall, ProxyRequest, RawHeaders, create_request
from tracelane.proxy.handler import Proxy
from tracelane.store.keys import ApiKey
from tracelens.llm.json_values import as_dict, try_parse_json
from tracelens.llm.messages import Message
from tracelens.support.formatting import format_value

# The gateway's rate limits are not a provider's errors, so a call waits for them to reset.
_RATE_LIMIT_CODES = ("rate_limit_exceeded", "model_rate_limited")
# The statuses for an error in a response with a success status.
_OUTAGE_STATUS = 502
_REJECTION_STATUS = 400


class _ResponseBuffer:
    """A `ResponseSink` that stores the response in memory."""

    def __init__(self) -> None:
        self.status = 0
        self.body = b""
        self.call: FinishedCall | None = None
        self.cost_usd: float | None = None

    async def start(self, status: int, headers: RawHeaders) -> None:
        self.status = status

    async def send(self, body: bytes, is_last: bool) -> None:
        self.body += body

    def on_record(self, call: FinishedCall, cost_usd: float | None) -> None:
        self.call = call
        self.cost_usd = cost_usd


class ModelCaller:
    def __init__(self, proxy: Proxy, keyring: Keyring, api_key: ApiKey, run_id: str, timeout_seconds: float) -> None:
        self._proxy = proxy
        self._keyring = keyring
        self._key_hash = api_key.key_hash
        self._session_id = EVAL_SESSION_PREFIX + run_id
        self._timeout_seconds = timeout_seconds
        self.total_cost_usd: float | None = None

    async def call_model(self, request: ModelCallRequest) -> ModelCallResponse:
        """Return the model's response, or a response with `error` set."""
        while True:
            try:
                return await self._attempt_call(request)
            except GatewayError as error:
                if error.code not in _RATE_LIMIT_CODES:
                    return ModelCallResponse(request.call_id, str(error))
                await asyncio.sleep(error.retry_after or 1)

    async def _attempt_call(self, request: ModelCallRequest) -> ModelCallResponse:
        proxy_request = await self._build_request(request)
        buffer = _ResponseBuffer()
        try:
            async with asyncio.timeout(self._timeout_seconds):
                await self._proxy.handle_request(proxy_request, buffer)
        except TimeoutError:
            message = f"The model sent no response within the case timeout of {self._timeout_seconds:g} s."
            response = ModelCallResponse(request.call_id, message)
        else:
            response = _build_response(request, buffer)
        if buffer.call:
            response.trace_id = proxy_request.trace_id
        if buffer.cost_usd is not None:
            self.total_cost_usd = (self.total_cost_usd or 0) + buffer.cost_usd
        return response

    async def _build_request(self, request: ModelCallRequest) -> ProxyRequest:
        await self._keyring.refresh()  # the key may have been revoked since the run started
        api_key = self._keyring.get_active_key(self._key_hash)
        headers = {SESSION_ID_HEADER: self._session_id, PROMPT_HEADER: request.prompt_label or ""}
        raw_body = bytes(request.body)
        body = as_dict(try_parse_json(raw_body))
        endpoint = EMBEDDINGS if request.is_embedding else CHAT_COMPLETIONS
        # A fallback's response is no evidence about the model under test, or from the chosen judge.
        return create_request(endpoint, api_key, raw_body, body, headers, allow_fallbacks=False)


def _build_response(request: ModelCallRequest, buffer: _ResponseBuffer) -> ModelCallResponse:
    call_id = request.call_id
    call = buffer.call
    assert call is not None, "the proxy records a call before it responds"
    if call.error:
        is_rejection = not call.error.is_outage
        status = buffer.status
        if status < HTTPStatus.MULTIPLE_CHOICES:
            status = _REJECTION_STATUS if is_rejection else _OUTAGE_STATUS
        return ModelCallResponse(call_id, f"{call.error.code}: {call.error.message}", status, is_rejection)
    body = as_dict(try_parse_json(buffer.body))
    if request.is_embedding:
        return ModelCallResponse(call_id, body=body)
    choices = CHAT_COMPLETIONS.decoder.decode_response(body).choices
    if not choices:  # as from a content filter that blocks the prompt
        return ModelCallResponse(call_id, "The provider sent no chat response.", _REJECTION_STATUS, is_rejection=True)
    choice = choices[0]
    return ModelCallResponse(
        call_id,
        body=body,
        output=_format_output(choice.message),
        is_truncated=not (choice.is_complete or choice.message.refusal),
        latency_ms=round(call.attempts[-1].duration_seconds * 1000, 3),
        cost_usd=buffer.cost_usd,
    )


def _format_output(message: Message) -> str:
    """Return the text of `message` or, if it only calls tools, those calls as JSON."""
    if text := message.text or message.refusal:
        return text
    tool_calls = [{"name": call.name, "arguments": call.arguments} for call in message.tool_calls]
    return format_value(tool_calls) if tool_calls else ""
