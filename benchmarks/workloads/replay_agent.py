"""An adapter that replays the recorded tau2-bench conversations in conversations.json, one per trial."""

import json
from pathlib import Path

from tracelens import AgentAdapter, StepType, Task, ToolCall, Transcript, TranscriptStep
from tracelens.core.transcript import TranscriptTurn


class ReplayAgent(AgentAdapter):
    def __init__(self) -> None:
        self._conversations_by_task = json.loads(Path("conversations.json").read_text())

    async def run(self, task: Task) -> Transcript:
        conversation = self._conversations_by_task[task.task_id].pop(0)
        messages = conversation["messages"]
        results = {message["tool_call_id"]: message["content"] for message in messages if message["role"] == "tool"}
        transcript = self.start_transcript(task)
        transcript.metadata = {"trial": conversation["trial"], "reward": conversation["passed"]}
        user_message = None
        step_start = 0
        for message in messages:
            if message["role"] == "user":
                user_message = message["content"]
            elif message["role"] == "assistant" and user_message is not None:
                _add_steps(transcript, message, results)
                if not message.get("tool_calls"):
                    step_end = len(transcript.steps)
                    turn = TranscriptTurn(
                        user_message=user_message, output=message["content"], step_start=step_start, step_end=step_end
                    )
                    transcript.turns.append(turn)
                    transcript.final_output = turn.output
                    step_start = step_end
        return transcript


def _add_steps(transcript: Transcript, message: dict, results: dict[str, str]) -> None:
    transcript.add_step(TranscriptStep(step_type=StepType.LLM_CALL, content=message["content"]))
    for call in message.get("tool_calls") or ():
        result = results[call["id"]]
        error = result if result.startswith("Error") else None
        tool_call = ToolCall(tool_name=call["name"], arguments=call["arguments"], result=result, error=error)
        transcript.add_step(TranscriptStep(step_type=StepType.TOOL_CALL, tool_call=tool_call))
