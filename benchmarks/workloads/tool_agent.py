"""An agent that does no work, and records two tool calls."""

from tracelens import AgentAdapter, StepType, Task, ToolCall, Transcript, TranscriptStep


class Agent(AgentAdapter):
    async def run(self, task: Task) -> Transcript:
        index = task.input_data["index"]
        transcript = self.start_transcript(task)
        for tool_name in ("find_order", "issue_refund"):
            tool_call = ToolCall(tool_name=tool_name, arguments={"order_id": f"A{index}"}, result="ok")
            transcript.add_step(TranscriptStep(step_type=StepType.TOOL_CALL, tool_call=tool_call))
        transcript.final_output = f"Refunded {index}."
        return transcript
