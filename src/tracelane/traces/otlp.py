"""Converts an OTLP export request to the rows that are stored, under the content policy."""

import hashlib
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from tracelane.conventions import PROMPT_NAME_ATTRIBUTE, PROMPT_VERSION_ATTRIBUTE
from tracelane.errors import GatewayError
from tracelane.store.keys import ApiKey
from tracelane.store.spans import SpanLogRow, SpanRow
from tracelane.traces.content_policy import ContentPolicy
from tracelane.traces.redaction import redact_credential_fields
from tracelane.traces.reported_calls import CallTotals, ReportedCallPricing, normalize_embedding
from tracelens.core.otlp import (
    ExportRequest,
    LogRecord,
    Signal,
    convert_log_record,
    decode_attributes,
    decode_events,
    format_hex,
    parse_export_request,
    parse_parent_span_id,
    parse_span_id,
    parse_trace_id,
    validate_time,
)
from tracelens.core.span_attributes import MODEL_ATTRIBUTES, SESSION_ATTRIBUTES, USER_ATTRIBUTES, get_text_attribute
from tracelens.core.span_events import merge_event_messages
from tracelens.core.spans import get_step_type
from tracelens.core.transcript import StepType

MAX_ITEMS = 20_000
"""The maximum number of spans or log records in a request."""

_MAX_STORED_BYTES = 64 * 2**20
_MAX_LABEL_LENGTH = 256
_MAX_ERROR_LENGTH = 300
_RECORD_ID_BYTES = 16
_NO_TOTALS = CallTotals()
_USER_NAMES = frozenset(USER_ATTRIBUTES)


@dataclass
class DecodedExport:
    spans: list[SpanRow] = field(default_factory=list)
    span_logs: list[SpanLogRow] = field(default_factory=list)
    rejected_count: int = 0
    error_message: str = ""
    """Why the first rejected span or log record was rejected."""

    def reject_item(self, location: str, reason: object) -> None:
        self.rejected_count += 1
        self.error_message = self.error_message or f"{location} was rejected: {str(reason)[:_MAX_ERROR_LENGTH]}."


def decode_spans(
    body: bytes, is_json: bool, api_key: ApiKey, policy: ContentPolicy, pricing: ReportedCallPricing
) -> DecodedExport:
    """Return a row for each valid span in `body`. Raise `GatewayError` if none is valid or a limit is exceeded."""
    request = _parse_request(body, is_json, "traces")
    export = DecodedExport()
    stored_size = 0
    for resource, scopes in request.resources:
        builder = _SpanRowBuilder(api_key, policy, pricing, resource)
        for scope, items in scopes:
            builder.set_scope(scope)
            for item in items:
                try:
                    row = builder.build_row(request.decode_item(item))
                except ValueError as error:
                    export.reject_item(f"Span {len(export.spans) + export.rejected_count + 1}", error)
                    continue
                export.spans.append(row)
                # A resource is stored with each of its spans, so a small request could otherwise fill the disk.
                stored_size += len(row.attributes) + len(row.details or "")
                if stored_size > _MAX_STORED_BYTES:
                    message = "The spans and their resources exceed 64 MiB. Send fewer spans."
                    raise GatewayError("body_too_large", message)
    if export.rejected_count and not export.spans:
        raise GatewayError("invalid_otlp", f"The request has no valid span. {export.error_message}")
    return export


def decode_logs(body: bytes, is_json: bool, api_key: ApiKey, policy: ContentPolicy) -> DecodedExport:
    """Return a row for each GenAI event in `body`. Raise `GatewayError` if `body` is invalid or exceeds a limit."""
    request = _parse_request(body, is_json, "logs")
    export = DecodedExport()
    occurrence_counts: Counter[tuple[str, str]] = Counter()
    for index, item in enumerate(request.iterate_items()):
        try:
            record = convert_log_record(request.decode_item(item), index)
        except ValueError as error:
            export.reject_item(f"Log record {index + 1}", error)
            continue
        if record is None:
            export.reject_item(f"Log record {index + 1}", "only GenAI message events that have a span are stored")
        elif policy.stores_content:
            export.span_logs.append(_build_log_row(record, api_key, policy, occurrence_counts))
    return export


def _build_log_row(
    record: LogRecord, api_key: ApiKey, policy: ContentPolicy, occurrence_counts: Counter[tuple[str, str]]
) -> SpanLogRow:
    """Return a row whose id is the same whenever `record` is sent. `occurrence_counts` is shared within a request."""
    redact_credential_fields(record.event)
    # The id covers only redacted text, and not the index, which depends on the batch.
    encoded_event = policy.encode_json({**record.event, "index": None})
    # A conversation can repeat a message, and a clock with millisecond resolution gives both the same time.
    occurrence_counts[record.span_id, encoded_event] += 1
    identity = f"{occurrence_counts[record.span_id, encoded_event]} {encoded_event}"
    record_id = hashlib.blake2b(identity.encode(), digest_size=_RECORD_ID_BYTES).hexdigest()
    time_us = record.event["time_ns"] // 1000 or time.time_ns() // 1000
    return SpanLogRow(
        api_key.tenant_id, record.trace_id, record.span_id, record_id, time_us, policy.encode_json(record.event)
    )


def _parse_request(body: bytes, is_json: bool, signal: Signal) -> ExportRequest:
    try:
        request = parse_export_request(body, is_json, signal)
    except ValueError as error:
        encoding = "JSON" if is_json else "protobuf"
        raise GatewayError("invalid_otlp", f"The body is not valid OTLP {encoding}: {error}.") from None
    if (item_count := request.count_items()) > MAX_ITEMS:
        noun = "spans" if signal == "traces" else "log records"
        message = f"A request may contain {MAX_ITEMS:,} {noun}, got {item_count:,}. Send smaller batches."
        raise GatewayError("too_many_spans", message)
    return request


class _SpanRowBuilder:
    """Converts the spans of one resource. Its methods raise `ValueError` for an invalid span."""

    def __init__(self, api_key: ApiKey, policy: ContentPolicy, pricing: ReportedCallPricing, resource: Any) -> None:
        self._api_key = api_key
        self._policy = policy
        self._pricing = pricing
        try:
            self._resource = self._filter_attributes(decode_attributes(resource.attributes))
        except ValueError as error:
            raise GatewayError("invalid_otlp", f"A resource is not valid: {error}.") from None
        # Spans repeat their names, labels and ids.
        self._redact_text = cache(policy.redact_text)
        self._encode_id = cache(lambda raw_id: policy.encode_id(api_key.tenant_id, raw_id))
        self._service = self._find_label(self._resource, ("service.name",))
        self._default_session_id = get_text_attribute(self._resource, SESSION_ATTRIBUTES)
        self._default_user_id = get_text_attribute(self._resource, USER_ATTRIBUTES)
        self._shared_details: dict[str, Any] = {}
        self._shared_details_json = ""

    def set_scope(self, scope: Any) -> None:
        self._shared_details = {"resource": self._resource, "scope": {"name": scope.name, "version": scope.version}}
        self._shared_details_json = ""

    def build_row(self, span: Any) -> SpanRow:
        trace_id = parse_trace_id(span.trace_id)
        span_id = parse_span_id(span.span_id)
        parent_span_id = parse_parent_span_id(span.parent_span_id)
        start_ns = validate_time(span.start_time_unix_nano)
        end_ns = validate_time(span.end_time_unix_nano)
        policy = self._policy
        status = span.status
        attributes = decode_attributes(span.attributes)
        events = decode_events(span.events) if span.events else []
        attributes = self._filter_attributes(merge_event_messages(attributes, events) if events else attributes)
        step_type = get_step_type(attributes)
        call_attributes = attributes if step_type is StepType.LLM_CALL else None
        if step_type is None:
            call_attributes = normalize_embedding(attributes)
        model = self._find_label(call_attributes or attributes, MODEL_ATTRIBUTES)
        totals = self._pricing.compute_totals(call_attributes, model, start_ns / 1e9) if call_attributes else _NO_TOTALS
        prompt_name, prompt_version = self._find_prompt(attributes)
        user_id = None if _USER_NAMES.isdisjoint(attributes) else get_text_attribute(attributes, USER_ATTRIBUTES)
        # Positional, because keyword arguments are measurably slower at this many fields per span.
        return SpanRow(
            self._api_key.tenant_id,
            trace_id,
            span_id,
            parent_span_id,
            self._redact_text(policy.filter_name(span.name, attributes)),
            span.kind,
            start_ns // 1000,
            max(end_ns - start_ns, 0) // 1000,
            status.code,
            policy.redact_content(status.message) if status.message else None,
            self._service,
            model,
            self._encode_id(get_text_attribute(attributes, SESSION_ATTRIBUTES) or self._default_session_id),
            totals.cost_usd,
            policy.encode_json(attributes),
            self._encode_details(events, span.links),
            self._api_key.id,
            "otlp" if call_attributes else None,
            totals.input_tokens,
            totals.output_tokens,
            prompt_name,
            prompt_version,
            self._encode_id(user_id or self._default_user_id),
            step_type is StepType.TOOL_CALL or None,
        )

    def _encode_details(self, events: list[dict[str, Any]], links: Iterable[Any]) -> str:
        if not events and not links:
            self._shared_details_json = self._shared_details_json or self._policy.encode_json(self._shared_details)
            return self._shared_details_json
        for event in events:
            event["attributes"] = self._filter_attributes(event["attributes"])
            event["name"] = self._policy.filter_name(event["name"], event["attributes"])
        link_fields = [
            {
                "trace_id": format_hex(link.trace_id),
                "span_id": format_hex(link.span_id),
                "attributes": self._filter_attributes(decode_attributes(link.attributes)),
            }
            for link in links
        ]
        return self._policy.encode_json(self._shared_details | {"events": events, "links": link_fields})

    def _filter_attributes(self, attributes: dict[str, Any]) -> dict[str, Any]:
        attributes = self._policy.filter_attributes(attributes)
        redact_credential_fields(attributes)
        return attributes

    def _find_prompt(self, attributes: dict[str, Any]) -> tuple[str | None, str | None]:
        if PROMPT_NAME_ATTRIBUTE not in attributes:
            return None, None
        name = self._find_label(attributes, (PROMPT_NAME_ATTRIBUTE,))
        return name, self._find_label(attributes, (PROMPT_VERSION_ATTRIBUTE,))

    def _find_label(self, attributes: dict[str, Any], names: Iterable[str]) -> str | None:
        label = get_text_attribute(attributes, names)
        # Truncated after redaction, which would not recognize part of a secret.
        return label and self._redact_text(label)[:_MAX_LABEL_LENGTH]
