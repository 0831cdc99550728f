"""CPU time of protocol translation, for each request, response and stream event."""

import json
import time
import timeit
from functools import partial

from markdown_table import print_table
from tracelens.llm.anthropic_messages import AnthropicMessagesCodec
from tracelens.llm.messages import (
    ChatRequest,
    ChatResponse,
    Choice,
    Message,
    RequestParameters,
    TextPart,
    ToolCallPart,
    ToolResultPart,
)
from tracelens.llm.openai_chat import OpenAIChatCodec
from tracelens.llm.openai_responses import OpenAIResponsesCodec
from tracelens.llm.sse import encode_event
from tracelens.llm.translation.adjustments import TranslationOptions
from tracelens.llm.translation.translator import create_translation
from tracelens.llm.usage import Usage

CODECS = {"Messages": AnthropicMessagesCodec(), "chat": OpenAIChatCodec(), "Responses": OpenAIResponsesCodec()}
DIRECTIONS = [("Messages", "chat"), ("chat", "Messages"), ("Responses", "chat"), ("Responses", "Messages")]
TEXT_EVENTS = {
    "chat": {"id": "c", "object": "chat.completion.chunk", "choices": [{"index": 0, "delta": {"content": "word "}}]},
    "Messages": {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "word "}},
}
OPTIONS = TranslationOptions("model")
KILOBYTE_COUNTS = (1, 200)


def build_request(codec, kilobyte_count):
    """Return a request with one tool call and its result in each kilobyte."""
    messages = [Message.from_text("user", "Summarize the files.")]
    for index in range(kilobyte_count):
        call = ToolCallPart(f"call_{index}", "read_file", {"path": f"src/module_{index}.py"})
        messages.append(Message("assistant", [TextPart("Reading the next file."), call]))
        messages.append(Message("tool", [ToolResultPart(call.id, "word " * 140)]))
    return codec.encode_request(ChatRequest(RequestParameters("model", 1000), messages))


def build_response(codec, kilobyte_count):
    choice = Choice(Message.from_text("assistant", "word " * 200 * kilobyte_count))
    return json.loads(json.dumps(codec.encode_response(ChatResponse("id", "model", [choice], Usage(10, 10)))))


def measure_microseconds(function, call_count):
    seconds = min(timeit.repeat(function, timer=time.process_time, number=call_count, repeat=10))
    return f"{seconds / call_count * 1e6:,.0f} µs"


def measure_direction(client, provider):
    translate = partial(create_translation, CODECS[client], CODECS[provider], options=OPTIONS)
    requests = [build_request(CODECS[client], count) for count in KILOBYTE_COUNTS]
    cells = [measure_microseconds(partial(translate, request), 20) for request in requests]
    translation = translate(requests[0])
    responses = [build_response(CODECS[provider], count) for count in KILOBYTE_COUNTS]
    cells += [measure_microseconds(partial(translation.translate_response, response), 200) for response in responses]
    feed_event = partial(translation.create_stream_translator().feed, encode_event(TEXT_EVENTS[provider]))
    return [f"{client} to {provider}", *cells, measure_microseconds(feed_event, 4000)]


if __name__ == "__main__":
    header = ["Direction", "1 KB request", "200 KB request", "1 KB response", "200 KB response", "Stream event"]
    print_table(header, [measure_direction(*direction) for direction in DIRECTIONS])
