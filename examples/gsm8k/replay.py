"""Replays a real model's recorded solutions to GSM8K. The environment variable GSM8K_MODEL selects the model.

The data is `example_model_solutions.jsonl` from OpenAI's grade-school-math repository (MIT license).
"""

import os

from tracelens import AgentAdapter, CodeGrader


def parse_final_answer(solution):
    """Return the text after the last "A:" in `solution`, without commas, or None if there is no "A:"."""
    _, marker, answer = solution.rpartition("A:")
    if not marker:
        return None
    return answer.strip().replace(",", "")


class Replay(AgentAdapter):
    """Returns the recorded solution instead of calling a model."""

    async def run(self, task):
        model = os.environ["GSM8K_MODEL"]
        transcript = self.start_transcript(task)
        transcript.final_output = task.metadata[model]["solution"]
        return transcript


class FinalAnswer(CodeGrader):
    """Passes a solution whose final answer equals that of the ground truth."""

    def __init__(self):
        super().__init__("final_answer")

    def compute_metrics(self, transcript, task):
        expected = parse_final_answer(task.metadata["ground_truth"])
        actual = parse_final_answer(transcript.final_output)
        return {"correct": float(actual == expected)}

    def determine_pass(self, metrics, task):
        score = metrics["correct"]
        passed = score == 1
        return passed, score

    def explain_failure(self, transcript, task):
        expected = parse_final_answer(task.metadata["ground_truth"])
        actual = parse_final_answer(transcript.final_output)
        return f"expected {expected}, got {actual}"
