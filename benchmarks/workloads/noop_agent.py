"""An agent that adds two numbers without any I/O, and its grader. Both TraceLens and Traceward run this file."""

from tracelens import AgentAdapter, CodeGrader


class Agent(AgentAdapter):
    async def run(self, task):
        transcript = self.start_transcript(task)
        transcript.final_output = {"answer": task.input_data["a"] + task.input_data["b"]}
        return transcript


class SumGrader(CodeGrader):
    def __init__(self):
        super().__init__("correct")

    def compute_metrics(self, transcript, task):
        return {"correct": float(transcript.final_output["answer"] == task.metadata["expected"])}

    def determine_pass(self, metrics, task):
        return metrics["correct"] == 1, metrics["correct"]
