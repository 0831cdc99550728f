"""An agent whose results `tlane eval publish` accepts."""

from tracelens import AgentAdapter, ContainsGrader, PromptSpec


class Agent(AgentAdapter):
    provenance_prompts = PromptSpec.from_prompts(system_prompt="Say pong.")

    async def run(self, task):
        transcript = self.start_transcript(task)
        transcript.final_output = "pong"
        return transcript


class Grader(ContainsGrader):
    def __init__(self):
        super().__init__("pong", required="pong")
