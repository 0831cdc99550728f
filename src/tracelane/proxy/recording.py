"""Stores a finished call as a span, a ledger event and a charge, in one transaction."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import lru_cache

from tracelane.conventions import (
    CONVERSATION_ID_ATTRIBUTE,
    KEY_ID_ATTRIBUTE,
    PROMPT_NAME_ATTRIBUTE,
    PROMPT_VERSION_ATTRIBUTE,
    USER_ID_ATTRIBUTE,
)
from tracelane.keys.limiter import Limiter, get_current_month
from tracelane.ledger.chain import LedgerEvent
from tracelane.providers.registry import PROVIDERS
from tracelane.proxy.call_cost import AttemptCost, CallCost, compute_call_cost
from tracelane.proxy.context import AttemptResult, FinishedCall
from tracelane.proxy.request_labels import BUSINESS_REFERENCE_ATTRIBUTE, decode_labels
from tracelane.proxy.span_content import add_content_attributes
from tracelane.store.limits import Charge
from tracelane.store.provider_resources import OwnedResources
from tracelane.store.spans import STATUS_ERROR, STATUS_UNSET, SpanRow
from tracelane.store.writer import WriteRequest
from tracelane.traces.content_policy import ContentPolicy
from tracelane.traces.failure_counter import FailureCounter
from tracelens.llm.json_values import JsonObject, drop_none_values
from tracelens.llm.pricing import NANO_USD_PER_USD
from tracelens.llm.usage import Usage

_SPAN_KIND_CLIENT = 3
# The gateway ends an attempt with one of these before it sends anything.
_UNSENT_ATTEMPT_CODES = frozenset({"model_rate_limited", "untranslatable_request"})
# An attempt that ends with one of these says nothing about its deployment.
_NON_DEPLOYMENT_ERROR_CODES = frozenset(
    {"audit_unavailable", "client_disconnected", "internal_error", "untranslatable_request"}
)


def is_rejected(call: FinishedCall) -> bool:
    """Return whether the gateway sent `call` to no deployment. It is then counted, and has no span."""
    return call.error is not None and all(
        attempt.error and attempt.error.code in _UNSENT_ATTEMPT_CODES for attempt in call.attempts
    )


class CallRecorder:
    def __init__(
        self, limiter: Limiter, policy: ContentPolicy, failures: FailureCounter, on_cost: Callable[[CallCost], None]
    ) -> None:
        self._limiter = limiter
        self._policy = policy
        self._failures = failures
        self._on_cost = on_cost
        self._redact_name = lru_cache(maxsize=1024)(policy.redact_text)

    def record(
        self, call: FinishedCall, resources: Sequence[OwnedResources] = ()
    ) -> tuple[CallCost, asyncio.Future[object]]:
        """Queue the record of `call`, and settle its reservation. The future is done when the record is durable.

        The owners of `resources` are written in the same transaction.
        """
        write_request = WriteRequest()
        try:
            cost = compute_call_cost(call)
            if not is_rejected(call):
                write_request = self._build_write_request(call, cost)
                write_request.resources = resources
        finally:  # the reservation must be released even if the record cannot be built
            write_future = self._limiter.settle(call.reservation_id, write_request)
        if write_request.spans:
            self._count_attempts(call, cost)
            self._on_cost(cost)
        return cost, write_future

    def _count_attempts(self, call: FinishedCall, cost: CallCost) -> None:
        for attempt, (usage, _, _) in zip(call.attempts, cost.attempts, strict=True):
            deployment = attempt.deployment
            if deployment.rate_limit and usage:
                self._limiter.deployments.add_tokens(deployment.rate_limit, usage.input_tokens + usage.output_tokens)
            if attempt.error and attempt.error.code not in _NON_DEPLOYMENT_ERROR_CODES:
                model = self._redact_name(deployment.model)
                label = self._redact_name(deployment.label)
                self._failures.count_attempt(call.request.api_key, model, label, attempt.error.code)

    def _build_write_request(self, call: FinishedCall, cost: CallCost) -> WriteRequest:
        request = call.request
        policy = self._policy
        attributes = _build_attributes(call, cost) | decode_labels(request.headers, request.body, policy)
        if call.error or len(call.attempts) > 1:
            attributes |= _build_error_attributes(call, cost, policy)
        if policy.stores_content:
            chat_request = request.endpoint.decoder.decode_request(request.body, request.parameters)
            add_content_attributes(attributes, chat_request, call.attempts[-1].response)
        span = self._build_span(call, cost, attributes)
        event = _build_ledger_event(call, span, self._select_ledger_reference(attributes))
        charges = []
        if charge_nano_usd := cost.charge_nano_usd:
            charges.append(Charge(request.api_key.id, get_current_month(), charge_nano_usd))
        return WriteRequest([span], [event], charges)

    def _select_ledger_reference(self, attributes: JsonObject) -> str | None:
        business_reference = attributes.get(BUSINESS_REFERENCE_ATTRIBUTE)
        # The ledger cannot be erased, so it must not identify the end user.
        if not business_reference or business_reference == attributes.get(USER_ID_ATTRIBUTE):
            return None
        return self._policy.redact_text(business_reference)

    def _build_span(self, call: FinishedCall, cost: CallCost, attributes: JsonObject) -> SpanRow:
        request = call.request
        policy = self._policy
        tenant_id = request.api_key.tenant_id
        model = self._redact_name(call.attempts[-1].deployment.model)
        usage = cost.usage
        user_id = policy.encode_id(tenant_id, attributes.get(USER_ID_ATTRIBUTE))
        status_message = None
        if call.error:
            # A provider's error message can quote the prompt.
            status_message = policy.redact_content(call.error.message) or call.error.code
        return SpanRow(
            tenant_id=tenant_id,
            trace_id=request.trace_id,
            span_id=request.span_id,
            parent_span_id=request.parent_span_id,
            name=f"{request.endpoint.operation} {model}",
            kind=_SPAN_KIND_CLIENT,
            start_us=request.start_time_ns // 1000,
            duration_us=round((time.perf_counter() - request.start_perf_counter) * 1e6),
            status_code=STATUS_ERROR if call.error else STATUS_UNSET,
            status_message=status_message,
            service=None,
            model=model,
            session_id=policy.encode_id(tenant_id, attributes.get(CONVERSATION_ID_ATTRIBUTE)),
            cost_usd=cost.cost_usd,
            attributes=policy.encode_attributes(attributes | {USER_ID_ATTRIBUTE: user_id} if user_id else attributes),
            details=None,
            key_id=request.api_key.id,
            call_source="gateway",
            input_tokens=usage.input_tokens if usage else None,
            output_tokens=usage.output_tokens if usage else None,
            prompt=attributes.get(PROMPT_NAME_ATTRIBUTE),
            prompt_version=attributes.get(PROMPT_VERSION_ATTRIBUTE),
            user_id=user_id,
        )


def _build_ledger_event(call: FinishedCall, span: SpanRow, business_reference: str | None) -> LedgerEvent:
    payload = {
        "model": span.model,
        "provider": call.attempts[-1].deployment.provider_name,
        "trace_id": span.trace_id,
        "span_id": span.span_id,
        "error": call.error.code if call.error else None,
        "input_tokens": span.input_tokens,
        "output_tokens": span.output_tokens,
        "cost_usd": span.cost_usd,
    }
    if business_reference:
        payload["business_reference"] = business_reference
    if span.prompt:
        payload["prompt"] = span.prompt
        payload["prompt_version"] = span.prompt_version
    api_key = call.request.api_key
    return LedgerEvent.create(api_key.tenant_id, call.request.endpoint.ledger_event_type, api_key.id, payload)


def _build_attributes(call: FinishedCall, cost: CallCost) -> JsonObject:
    """Return the span attributes that contain no message content."""
    request = call.request
    parameters = request.parameters
    attempt = call.attempts[-1]
    response = attempt.response
    finish_reasons = [choice.finish_reason for choice in response.choices if choice.finish_reason]
    attributes: JsonObject = {
        "gen_ai.operation.name": request.endpoint.operation,
        "gen_ai.provider.name": PROVIDERS[attempt.deployment.provider_name].otel_name,
        "gen_ai.request.model": attempt.deployment.model,
        "gen_ai.request.max_tokens": parameters.max_total_output_tokens or None,
        "gen_ai.request.stream": parameters.stream or None,
        "gen_ai.response.id": response.id or None,
        "gen_ai.response.model": response.model or None,
        "gen_ai.response.finish_reasons": finish_reasons or None,
        "gen_ai.response.time_to_first_chunk": attempt.time_to_first_chunk_seconds,
        "http.response.status_code": attempt.status,
        "tracelane.requested_model": parameters.model,
        "tracelane.adjusted_settings": attempt.adjusted_settings or None,
        "tracelane.provider_request_id": _get_request_id(attempt),
        KEY_ID_ATTRIBUTE: request.api_key.id,
        "tracelane.cost_usd": cost.cost_usd,
        "tracelane.cost_incomplete": (cost.total and not cost.total.is_complete) or None,
        "tracelane.usage_estimated": cost.attempts[-1].is_estimate or None,
    }
    if usage := cost.usage:
        _add_usage_attributes(attributes, usage)
    for name, value in parameters.sampling.items():
        attributes[f"gen_ai.request.{name}"] = value
    return drop_none_values(attributes)


def _add_usage_attributes(attributes: JsonObject, usage: Usage) -> None:
    attributes["gen_ai.usage.input_tokens"] = usage.input_tokens
    attributes["gen_ai.usage.output_tokens"] = usage.output_tokens
    attributes["gen_ai.usage.cache_read.input_tokens"] = usage.cache_read_tokens or None
    attributes["gen_ai.usage.cache_write.input_tokens"] = usage.cache_write_tokens or None
    attributes["gen_ai.usage.reasoning.output_tokens"] = usage.reasoning_tokens or None
    attributes["tracelane.service_tier"] = usage.tier
    for unit, count in usage.other_units.items():
        attributes[f"tracelane.usage.{unit}"] = count


def _build_error_attributes(call: FinishedCall, cost: CallCost, policy: ContentPolicy) -> JsonObject:
    """Return the attributes of the call's error, and of the attempts that another one replaced."""
    failed_attempts = [
        _describe_failed_attempt(attempt, attempt_cost, policy)
        for attempt, attempt_cost in zip(call.attempts[:-1], cost.attempts, strict=False)
    ]
    attributes: JsonObject = {"tracelane.failed_attempts": failed_attempts or None}
    if call.error:
        attributes["error.type"] = call.error.code
    for name, value in _describe_provider_error(call.attempts[-1], policy).items():
        attributes[f"tracelane.provider_error.{name}"] = value
    return drop_none_values(attributes)


def _describe_failed_attempt(attempt: AttemptResult, cost: AttemptCost, policy: ContentPolicy) -> JsonObject:
    assert attempt.error, "every attempt but the last has failed"
    fields = {
        "deployment": repr(attempt.deployment),
        "error": attempt.error.code,
        "status": attempt.status,
        "message": policy.redact_content(attempt.error.message),
        "request_id": _get_request_id(attempt),
        "duration_ms": round(attempt.duration_seconds * 1000, 1),
        "cost_usd": cost.cost.nano_usd / NANO_USD_PER_USD if cost.cost else None,
    }
    return drop_none_values(fields | _describe_provider_error(attempt, policy))


def _describe_provider_error(attempt: AttemptResult, policy: ContentPolicy) -> JsonObject:
    error = attempt.error.provider_error if attempt.error else None
    if error is None:
        return {}
    details = error.details if policy.stores_content else None
    return {
        "code": policy.filter_error_code(error.code),
        "type": policy.filter_error_code(error.type),
        "details": details,
    }


def _get_request_id(attempt: AttemptResult) -> str | None:
    provider_error = attempt.error.provider_error if attempt.error else None
    return attempt.request_id or (provider_error.request_id if provider_error else None)
