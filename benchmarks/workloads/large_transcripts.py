"""No-op agents that record six steps in each transcript, and fail a fifth of the tasks."""

import noop_agent

from tracelens import TranscriptStep

STEP_COUNT = 6


class Agent(noop_agent.Agent):
    sentences_per_step = 10

    async def run(self, task):
        transcript = await super().run(task)
        for step_index in range(STEP_COUNT):
            content = f"Step {step_index} of {task.name}. " + "Let me think about that. " * self.sentences_per_step
            transcript.add_step(TranscriptStep(step_type="llm_call", content=content, tokens_in=90, tokens_out=60))
        if task.input_data["a"] % 5 == 0:
            transcript.final_output = {"answer": None}
        return transcript


class VerboseAgent(Agent):
    sentences_per_step = 120
