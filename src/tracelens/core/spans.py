"""Converts OpenTelemetry spans to transcript steps, and decides which spans report the same call."""

from collections import Counter, defaultdict, deque
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

from tracelens.core.outages import ERROR_FINISH_REASON
from tracelens.core.span_attributes import (
    MODEL_ATTRIBUTES,
    TOOL_ARGUMENT_ATTRIBUTES,
    TOOL_RESULT_ATTRIBUTES,
    get_first_attribute,
    get_span_usage,
    get_stated_cost_usd,
    get_text_attribute,
    get_token_counts,
)
from tracelens.core.span_messages import (
    TRUNCATION_FINISH_REASONS,
    decode_json_attribute,
    filter_mappings,
    get_finish_reasons,
    get_tool_result,
    parse_message_parts,
    unflatten_list,
)
from tracelens.core.transcript import StepType, ToolCall, Transcript, TranscriptStep

# Alternative names of one value, in order of precedence.
_TOOL_NAME_ATTRIBUTES = ("gen_ai.tool.name", "tool.name", "ai.toolCall.name", "traceloop.entity.name")
_TOOL_CALL_ID_ATTRIBUTES = ("gen_ai.tool.call.id", "tool.id", "tool_call.id", "ai.toolCall.id")
_OPERATION_ATTRIBUTES = ("gen_ai.operation.name", "llm.request.type")
_QUERY_ATTRIBUTES = ("gen_ai.retrieval.query.text", "reranker.query", "input.value")
_DOCUMENT_TEXT_FIELDS = ("content", "text", "page_content")

_MODEL_OPERATIONS = ("chat", "text_completion", "generate_content", "completion")
_DOCUMENTS_FIELD = "retrieved_documents"


@dataclass(frozen=True)
class SpanData:
    """The fields of a finished span that steps are built from, without a dependency on OpenTelemetry."""

    span_id: int
    parent_id: int | None
    name: str
    start_ns: int
    end_ns: int
    attributes: Mapping[str, Any]
    error: str | None = None

    def get_first_attribute(self, names: Iterable[str]) -> Any:
        return get_first_attribute(self.attributes, names)

    @property
    def step_type(self) -> StepType | None:
        return get_step_type(self.attributes)

    @property
    def tool_name(self) -> str:
        return str(self.get_first_attribute(_TOOL_NAME_ATTRIBUTES) or self.name.removeprefix("execute_tool "))

    @property
    def tool_arguments(self) -> dict[str, Any]:
        arguments = _parse_tool_arguments(self.get_first_attribute(TOOL_ARGUMENT_ATTRIBUTES))
        return _unwrap_openllmetry_arguments(arguments) if "traceloop.entity.input" in self.attributes else arguments


class _ToolRequest(NamedTuple):
    """A tool call in a model's output."""

    call_id: str
    tool_name: str
    arguments: Any
    model_span: SpanData


def get_step_type(attributes: Mapping[str, Any]) -> StepType | None:
    """Return `TOOL_CALL` or `LLM_CALL`, or None for any other span."""
    span_kind = str(attributes.get("openinference.span.kind", "")).upper()
    operation = get_first_attribute(attributes, _OPERATION_ATTRIBUTES)
    is_framework_tool = "ai.toolCall.name" in attributes or attributes.get("traceloop.span.kind") == "tool"
    if span_kind == "TOOL" or operation == "execute_tool" or is_framework_tool:
        return StepType.TOOL_CALL
    is_unlabeled = not span_kind and operation in (None, "", "unknown")
    if span_kind == "LLM" or operation in _MODEL_OPERATIONS or (is_unlabeled and "gen_ai.request.model" in attributes):
        return StepType.LLM_CALL
    return None


def find_wrapper_ids[Id: Hashable](parent_ids: Mapping[Id, Id | None], call_types: Mapping[Id, StepType]) -> set[Id]:
    """Return the model calls that must not be counted, because a span inside them reports the same call.

    `parent_ids` has every span, and `call_types` has the `get_step_type` of the model calls and tool calls.
    """
    return {
        outer_id
        for inner_id, outer_id in _find_enclosing_steps(parent_ids, call_types).items()
        if call_types[inner_id] is call_types[outer_id] is StepType.LLM_CALL
    }


def get_retrieved_documents(transcript: Transcript) -> list[str]:
    """Return the distinct documents of the retrieval steps in `transcript`, in order."""
    documents = [str(document) for step in transcript.steps for document in _get_step_documents(step) or ()]
    return list(dict.fromkeys(documents))


def get_last_input_text(span: SpanData) -> str | None:
    """Return the last text or tool result in a model's input, which is the part that is new in this turn."""
    parts = parse_message_parts(span.attributes, "input", "text", "tool_call_response")
    if not parts:
        return None
    return str(parts[-1].get("content", get_tool_result(parts[-1])))


def convert_spans_to_steps(spans: Sequence[SpanData]) -> list[TranscriptStep]:
    """Return one step for each model call, tool call and retrieval, in chronological order."""
    spans = sorted(_drop_wrapper_spans(spans), key=lambda span: span.start_ns)
    tool_spans = [span for span in spans if span.step_type is StepType.TOOL_CALL]
    model_spans = [span for span in spans if span.step_type is StepType.LLM_CALL]
    steps = [(span, _build_model_step(span)) for span in model_spans]
    steps += _build_tool_steps(model_spans, tool_spans)
    steps += [(span, _build_retrieval_step(span)) for span in spans if _is_retrieval(span)]
    # Node.js has start times in milliseconds, so ties are common. The order in which the spans ended breaks them.
    span_indexes = {span.span_id: index for index, span in enumerate(spans)}
    steps.sort(key=lambda pair: (pair[1].timestamp, span_indexes[pair[0].span_id]))
    return [step for _, step in steps]


def add_span_steps(transcript: Transcript, spans: Sequence[SpanData]) -> None:
    """Add the steps of `spans` to `transcript`, except calls that the adapter has already recorded."""
    recorded_counts = Counter(_get_step_key(step) for step in transcript.steps)
    original_step_count = len(transcript.steps)
    for step in convert_spans_to_steps(spans):
        step_key = _get_step_key(step)
        if recorded_counts[step_key]:
            recorded_counts[step_key] -= 1
        else:
            transcript.add_step(step)
    if len(transcript.steps) > original_step_count:
        _sort_chronologically(transcript)
    if any(_is_truncated_output(span, transcript.final_output) for span in spans):
        transcript.is_truncated = True


def has_unrecovered_provider_error(spans: Sequence[SpanData]) -> bool:
    """Return whether the provider failed during a model call that raised nothing, and no later call was made."""
    model_spans = [span for span in _drop_wrapper_spans(spans) if span.step_type is StepType.LLM_CALL]
    last_start_ns = max((span.start_ns for span in model_spans), default=0)
    # Some instrumentors also set this finish reason for a rejected request, but then the span has an error.
    return any(
        span.end_ns >= last_start_ns and not span.error and ERROR_FINISH_REASON in get_finish_reasons(span.attributes)
        for span in model_spans
    )


def _is_truncated_output(span: SpanData, final_output: object) -> bool:
    """Return whether `span` is a model call that reached its token limit, and whose text is `final_output`."""
    if span.step_type is not StepType.LLM_CALL or not isinstance(final_output, str):
        return False
    is_truncated = any(reason in TRUNCATION_FINISH_REASONS for reason in get_finish_reasons(span.attributes))
    return is_truncated and _get_output_text(span).strip() == final_output.strip()


def _get_output_text(span: SpanData) -> str:
    return "".join(str(part.get("content")) for part in parse_message_parts(span.attributes, "output", "text"))


def _get_step_documents(step: TranscriptStep) -> list[Any] | None:
    """Return the documents of `step`, or None if it is not a retrieval."""
    if step.step_type is not StepType.INTERNAL or not isinstance(step.content, Mapping):
        return None
    documents = step.content.get(_DOCUMENTS_FIELD)
    return documents if isinstance(documents, list) else None


def _get_step_key(step: TranscriptStep) -> tuple[StepType, str | None]:
    if _get_step_documents(step) is not None:
        return step.step_type, _DOCUMENTS_FIELD
    tool_name = step.tool_call.tool_name if step.tool_call else None
    return step.step_type, tool_name


def _sort_chronologically(transcript: Transcript) -> None:
    # POSIX timestamps, because an adapter's naive datetimes cannot be compared with the spans' aware ones.
    transcript.steps.sort(key=lambda step: step.timestamp.timestamp())
    sorted_tool_calls = [step.tool_call for step in transcript.steps if step.tool_call]
    if len(sorted_tool_calls) == len(transcript.tool_calls):  # otherwise the adapter recorded calls without steps
        transcript.tool_calls = sorted_tool_calls


def _drop_wrapper_spans(spans: Sequence[SpanData]) -> list[SpanData]:
    """Keep only the innermost span of each call: a framework and a client library may both report it."""
    spans_by_id = {span.span_id: span for span in spans}
    parent_ids = {span.span_id: span.parent_id for span in spans}
    call_types = {span.span_id: step_type for span in spans if (step_type := span.step_type)}
    wrapper_ids = find_wrapper_ids(parent_ids, call_types)
    for inner_id, outer_id in _find_enclosing_steps(parent_ids, call_types).items():
        if _is_same_tool_call(spans_by_id[outer_id], spans_by_id[inner_id]):
            wrapper_ids.add(outer_id)
    # An exporter that retries can send a span twice.
    return [span for span_id, span in spans_by_id.items() if span_id not in wrapper_ids]


def _find_enclosing_steps[Id: Hashable](parent_ids: Mapping[Id, Id | None], step_ids: Container[Id]) -> dict[Id, Id]:
    """Return the nearest ancestor in `step_ids` of each step that has one. Spans in a cycle have none."""
    child_ids = defaultdict(list)
    for span_id, parent_id in parent_ids.items():
        child_ids[parent_id if parent_id in parent_ids else None].append(span_id)
    enclosing_ids = {}
    stack: list[tuple[Id, Id | None]] = [(root_id, None) for root_id in child_ids[None]]
    while stack:
        span_id, enclosing_id = stack.pop()
        if span_id in step_ids:
            if enclosing_id is not None:
                enclosing_ids[span_id] = enclosing_id
            enclosing_id = span_id
        stack += [(child_id, enclosing_id) for child_id in child_ids[span_id]]
    return enclosing_ids


def _is_same_tool_call(outer: SpanData, inner: SpanData) -> bool:
    if not outer.step_type is inner.step_type is StepType.TOOL_CALL or outer.tool_name != inner.tool_name:
        return False
    # A nested call with different arguments is a recursive call.
    outer_arguments = outer.tool_arguments
    inner_arguments = inner.tool_arguments
    return not outer_arguments or not inner_arguments or outer_arguments == inner_arguments


def _is_retrieval(span: SpanData) -> bool:
    span_kind = str(span.attributes.get("openinference.span.kind", "")).upper()
    return span_kind in ("RETRIEVER", "RERANKER") or span.attributes.get("gen_ai.operation.name") == "retrieval"


def _build_retrieval_step(span: SpanData) -> TranscriptStep:
    documents = (
        filter_mappings(decode_json_attribute(span.attributes.get("gen_ai.retrieval.documents")))
        or unflatten_list(span.attributes, "retrieval.documents.", "document.")
        or unflatten_list(span.attributes, "reranker.output_documents.", "document.")
    )
    texts = [get_first_attribute(document, _DOCUMENT_TEXT_FIELDS) for document in documents]
    content = {
        "query": span.get_first_attribute(_QUERY_ATTRIBUTES),
        _DOCUMENTS_FIELD: [str(text) for text in texts if text],
    }
    # The span's error is omitted: like a tool's, the agent may recover from it.
    return TranscriptStep(step_type=StepType.INTERNAL, timestamp=_convert_timestamp(span.start_ns), content=content)


def _build_model_step(span: SpanData) -> TranscriptStep:
    input_tokens, output_tokens = get_token_counts(span.attributes)
    step = TranscriptStep(
        step_type=StepType.LLM_CALL,
        timestamp=_convert_timestamp(span.start_ns),
        content=_get_output_text(span) or None,
        model=get_text_attribute(span.attributes, MODEL_ATTRIBUTES),
        tokens_in=input_tokens,
        tokens_out=output_tokens,
        cost_usd=get_stated_cost_usd(span.attributes),
        error=span.error,
    )
    if usage := get_span_usage(span.attributes):
        step.provider = usage.provider
        step.response_model = None if usage.model == step.model else usage.model
        step.service_tier = usage.service_tier
        step.tokens_in = usage.input_tokens or input_tokens
        step.cache_read_tokens = usage.cache_read_tokens
        step.cache_write_tokens = usage.cache_write_tokens
    return step


def _build_tool_steps(model_spans: list[SpanData], tool_spans: list[SpanData]) -> list[tuple[SpanData, TranscriptStep]]:
    """Return a step for each tool span and each requested call without one, paired with the span that it came from."""
    results_by_call_id = _collect_tool_results(model_spans)
    requests_by_span_id, unmatched_requests = _match_tool_requests(tool_spans, _collect_tool_requests(model_spans))
    steps = []
    for span in tool_spans:
        tool_call = ToolCall(
            tool_name=span.tool_name,
            arguments=span.tool_arguments,
            result=decode_json_attribute(span.get_first_attribute(TOOL_RESULT_ATTRIBUTES)),
            error=span.error,
            duration_ms=(span.end_ns - span.start_ns) / 1e6,
        )
        if request := requests_by_span_id.get(span.span_id):  # it supplies what the span does not report
            tool_call.arguments = tool_call.arguments or _parse_tool_arguments(request.arguments)
            if tool_call.result is None and not span.error:
                tool_call.result = results_by_call_id.get(request.call_id)
        steps.append((span, _build_tool_step(tool_call, span.start_ns)))
    for request in unmatched_requests:
        tool_call = ToolCall(
            tool_name=request.tool_name,
            arguments=_parse_tool_arguments(request.arguments),
            result=results_by_call_id.get(request.call_id),
        )
        steps.append((request.model_span, _build_tool_step(tool_call, request.model_span.end_ns)))
    return steps


def _build_tool_step(tool_call: ToolCall, start_ns: int) -> TranscriptStep:
    return TranscriptStep(step_type=StepType.TOOL_CALL, timestamp=_convert_timestamp(start_ns), tool_call=tool_call)


def _match_tool_requests(
    tool_spans: list[SpanData], requests: list[_ToolRequest]
) -> tuple[dict[int, _ToolRequest], list[_ToolRequest]]:
    """Return the request of each tool span that has one, by span id, and the requests without a span.

    A request matches a span with its tool name and call id, or else the earliest remaining span with its tool name.
    """
    requests_by_span_id: dict[int, _ToolRequest] = {}
    for is_matched_by_id in (True, False):
        span_ids_by_key: dict[tuple[str, str], deque[int]] = defaultdict(deque)
        for span in tool_spans:
            if span.span_id not in requests_by_span_id:
                call_id = str(span.get_first_attribute(_TOOL_CALL_ID_ATTRIBUTES)) if is_matched_by_id else ""
                span_ids_by_key[span.tool_name, call_id].append(span.span_id)
        unmatched_requests = []
        for request in requests:
            if span_ids := span_ids_by_key[request.tool_name, request.call_id if is_matched_by_id else ""]:
                requests_by_span_id[span_ids.popleft()] = request
            else:
                unmatched_requests.append(request)
        requests = unmatched_requests
    return requests_by_span_id, requests


def _collect_tool_requests(model_spans: list[SpanData]) -> list[_ToolRequest]:
    return [
        _ToolRequest(str(part.get("id")), str(part.get("name")), part.get("arguments"), span)
        for span in model_spans
        for part in parse_message_parts(span.attributes, "output", "tool_call")
    ]


def _collect_tool_results(model_spans: list[SpanData]) -> dict[str, Any]:
    """Return the tool results in the models' inputs, by call id."""
    raw_results = {
        str(part.get("id")): get_tool_result(part)
        for span in model_spans
        for part in parse_message_parts(span.attributes, "input", "tool_call_response")
    }
    return {call_id: decode_json_attribute(result) for call_id, result in raw_results.items()}


def _unwrap_openllmetry_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """Return the named arguments in OpenLLMetry's record of a call, or none if any argument is positional."""
    if "input_str" in call:  # a LangChain tool
        return _parse_tool_arguments(call.get("inputs") or call["input_str"])
    if call.keys() == {"args", "kwargs"}:
        return {} if call["args"] else _parse_tool_arguments(call["kwargs"])
    return call


def _parse_tool_arguments(raw_arguments: Any) -> dict[str, Any]:
    arguments = decode_json_attribute(raw_arguments)
    if arguments is None:
        return {}
    return dict(arguments) if isinstance(arguments, Mapping) else {"input": arguments}


def _convert_timestamp(timestamp_ns: int) -> datetime:
    return datetime.fromtimestamp(timestamp_ns / 1e9, UTC)
