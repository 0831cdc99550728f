"""Runs one model call through the proxy's stages.

1. Route: `providers.routing` lists the deployments for the model name, and `affinity` narrows them to the
   provider account that has the state to which a Responses request refers.
2. Admit: `admission` applies the key's rate limit, and reserves budget.
3. Send: `failover` runs one `attempt` after another, each with an `upstream_request` that may be translated.
   The response of the last is relayed to the client.
4. Record: `recording` stores the span, the ledger event and the charge, from the attempts' results.

The client receives the end of a response only after the record is durable.
"""

import asyncio
from collections.abc import Mapping, Sequence

from tracelane.errors import GatewayError
from tracelane.keys.limiter import Limiter
from tracelane.providers.endpoints import CHAT_COMPLETIONS
from tracelane.providers.routing import Router
from tracelane.proxy.admission import admit_call, compute_deployment_costs
from tracelane.proxy.affinity import list_owned_resources, route_with_affinity
from tracelane.proxy.attempt import Attempt
from tracelane.proxy.client_stream import ClientStream
from tracelane.proxy.context import CallError, FinishedCall, ProxyRequest, ResponseSink
from tracelane.proxy.failover import AttemptSequence
from tracelane.proxy.item_references import encrypt_referable_items, resolve_item_references
from tracelane.proxy.recording import CallRecorder
from tracelane.proxy.upstream import UpstreamClient
from tracelane.store.database import Database
from tracelane.store.keys import ApiKey
from tracelane.store.provider_resources import OwnedResources
from tracelane.store.writer import StoreWriter
from tracelens.llm.codec import encode_error
from tracelens.llm.provider_errors import decode_provider_error
from tracelens.llm.responses_state import ResponsesOutputObserver
from tracelens.llm.translated_history import TRANSLATION_MARKER
from tracelens.llm.usage import Usage

_CLIENT_DISCONNECTED = CallError("client_disconnected", "The client disconnected before the response was complete.")
_INTERNAL_ERROR = CallError("internal_error", "The gateway failed.")


class Proxy:
    def __init__(
        self, router: Router, database: Database, writer: StoreWriter, limiter: Limiter, recorder: CallRecorder
    ) -> None:
        self.router = router
        self.upstream = UpstreamClient()
        self._database = database
        self._writer = writer
        self._limiter = limiter
        self._recorder = recorder

    def validate_model(self, api_key: ApiKey, model: str) -> None:
        """Raise the routing or pricing error with which every eval call of `api_key` to `model` would fail."""
        deployments = self.router.route(model, CHAT_COMPLETIONS, allow_fallbacks=False)
        if api_key.budget_usd_monthly is not None:
            compute_deployment_costs(model, deployments, Usage())

    async def handle_request(self, request: ProxyRequest, sink: ResponseSink) -> None:
        """Forward `request`, send the response to `sink`, and record the call if it was admitted.

        Raise `GatewayError` only if nothing was sent to `sink`. Cancellation closes the connection to the provider.
        """
        if request.endpoint.protocol == "responses" and TRANSLATION_MARKER in request.raw_body:
            request = await resolve_item_references(request, self._database)
        if request.endpoint.protocol == "responses" or "thread" in request.body:
            deployments = await route_with_affinity(request, self.router, self._database)
        else:
            deployments = self.router.route(request.parameters.model, request.endpoint, request.allow_fallbacks)
        admission = await admit_call(request, deployments, self._writer, self._limiter)
        attempts = AttemptSequence(self.upstream, self._limiter.deployments, request, admission.deployments)
        await _AdmittedCall(request, admission.reservation_id, attempts, self._recorder, sink).run()


class _AdmittedCall:
    """Sends a call and records it exactly once, however it ends."""

    def __init__(
        self,
        request: ProxyRequest,
        reservation_id: str | None,
        attempts: AttemptSequence,
        recorder: CallRecorder,
        sink: ResponseSink,
    ) -> None:
        self._request = request
        self._reservation_id = reservation_id
        self._attempts = attempts
        self._recorder = recorder
        self._sink = sink
        self._observer = ResponsesOutputObserver() if request.endpoint.protocol == "responses" else None
        self._stream = ClientStream(sink, self._observer)
        self._is_recorded = False

    async def run(self) -> None:
        try:
            await self._send_and_respond()
        except BaseException as error:
            if not self._is_recorded:
                is_disconnect = isinstance(error, asyncio.CancelledError | OSError)
                write_future = self._record(_CLIENT_DISCONNECTED if is_disconnect else _INTERNAL_ERROR)
                write_future.cancel()  # discards the future, but the write proceeds
            raise

    async def _send_and_respond(self) -> None:
        try:
            try:
                attempt = await self._attempts.send(self._stream.schedule_keep_alives)
            finally:
                self._stream.stop_keep_alives()
            if attempt.is_stream:
                await self._forward_stream(attempt)
            elif self._stream.is_started:
                await self._forward_body_as_error_event(attempt)
            else:
                await self._forward_body(attempt)
        except GatewayError as error:
            await self._fail(error)

    async def _forward_body(self, attempt: Attempt) -> None:
        status, headers, raw_body, body = attempt.build_client_response()
        if self._observer:
            self._observer.add_body(body)
        await self._record()
        await self._sink.start(status, [*headers, (b"content-length", b"%d" % len(raw_body))])
        await self._sink.send(raw_body, is_last=True)

    async def _forward_stream(self, attempt: Attempt) -> None:
        response = attempt.build_client_response()
        await self._stream.start(response.status, response.headers)
        final_events = await attempt.relay_stream(self._stream.send)
        if self._observer:
            self._observer.add_events(final_events)
        await self._record()
        await self._stream.end(final_events)

    async def _forward_body_as_error_event(self, attempt: Attempt) -> None:
        """End a stream that keep-alives started during an earlier attempt."""
        if attempt.error is None:
            raise GatewayError("stream_cut", "The provider responded to a request for a stream with a single body.")
        response = attempt.build_client_response()
        error = decode_provider_error(response.raw_body, response.status, {})
        await self._record()
        code = error.code or error.type or "provider_error"
        await self._end_stream_with_error(code, error.message, {"type": error.type or code})

    async def _fail(self, error: GatewayError) -> None:
        """Record `error`. Raise it if the client has received nothing, and otherwise end the stream with it."""
        if not self._is_recorded:
            try:
                await self._record(CallError(error.code, str(error)))
            except GatewayError as store_error:
                error = store_error
        if not self._stream.is_started:
            raise error
        await self._end_stream_with_error(error.code, str(error), error.details)

    async def _end_stream_with_error(self, code: str, message: str, details: Mapping[str, object]) -> None:
        sequence_number = self._observer.next_sequence_number if self._observer else 0
        decoder = self._request.endpoint.decoder
        await self._stream.end(decoder.encode_error_event(encode_error(code, message, details), sequence_number))

    def _record(self, error: CallError | None = None) -> asyncio.Future[object]:
        results = self._attempts.finish(error)
        self._is_recorded = True
        call = FinishedCall(self._request, self._reservation_id, results, error or results[-1].error)
        cost, write_future = self._recorder.record(call, self._list_resources(call))
        self._sink.on_record(call, cost.cost_usd)
        return write_future

    def _list_resources(self, call: FinishedCall) -> Sequence[OwnedResources]:
        if not call.attempts:  # after an internal error, whose reservation must still be released
            return ()
        if self._observer:
            encrypted_contents = encrypt_referable_items(call.request, self._observer.items_by_id)
            return list_owned_resources(call, self._observer.resource_ids, encrypted_contents)
        if "thread" in call.request.body and (message_id := call.attempts[-1].response.id):
            return list_owned_resources(call, {message_id}, {})
        return ()
