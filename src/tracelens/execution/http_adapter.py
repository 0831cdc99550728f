"""Adapters for an agent that is served at an HTTP endpoint."""

from typing import Any

from tracelens.core.run_metrics import HTTP_RETRY_COUNT
from tracelens.core.task import Task
from tracelens.core.transcript import HTTP_REQUEST_TOOL, StepType, ToolCall, Transcript, TranscriptStep
from tracelens.execution.adapters import AgentAdapter, get_output_field
from tracelens.transport.client import HTTPResponse, JSONClient
from tracelens.transport.config import HTTPAdapterConfig


class HTTPAPIAdapter(AgentAdapter):
    """Sends each task's input as JSON, and records each response as a tool call named `http_request`."""

    def __init__(self, config: HTTPAdapterConfig) -> None:
        self.config = config
        self._client = JSONClient(config)

    def build_request_body(self, task: Task) -> Any:
        return task.input_data

    def parse_response_body(self, data: Any) -> Any:
        return data

    async def run(self, task: Task) -> Transcript:
        transcript = self.start_transcript(task)
        transcript.relies_on_spans = True
        body = self.build_request_body(task)

        def record_response(response: HTTPResponse) -> None:
            tool_call = ToolCall(
                tool_name=HTTP_REQUEST_TOOL,
                arguments={"method": self.config.method, "url": self._client.display_url, "body": body},
                result={"status_code": response.status, "body": response.data},
                duration_ms=response.duration_ms,
            )
            transcript.add_step(TranscriptStep(step_type=StepType.TOOL_CALL, tool_call=tool_call))

        step_count_before_request = len(transcript.steps)
        response_body = await self._client.request(body, record_response)
        # The gate checks whether retried errors concentrate on particular tasks.
        if retry_count := len(transcript.steps) - step_count_before_request - 1:
            transcript.metadata[HTTP_RETRY_COUNT] = retry_count
        transcript.final_output = self.parse_response_body(response_body)
        transcript.add_step(TranscriptStep(step_type=StepType.AGENT_OUTPUT, content=transcript.final_output))
        return transcript

    async def close(self) -> None:
        """Close the open connections. The next request opens new ones."""
        await self._client.close()

    async def after_run(self) -> None:
        await self.close()


class FieldAdapter(HTTPAPIAdapter):
    """Takes the output from the dotted path `output_field` of the response body, such as `data.answers.0`."""

    def __init__(self, config: HTTPAdapterConfig, output_field: str | None) -> None:
        super().__init__(config)
        self._output_field = output_field

    def parse_response_body(self, data: Any) -> Any:
        return get_output_field(data, self._output_field)
