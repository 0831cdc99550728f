"""Graders that wait on a provider, or could use the network."""

import asyncio

from support.factories import build_task, run_trials
from tracelens import (
    CompositeGrader,
    ExactMatchGrader,
    GraderConfig,
    InMemoryProvider,
    JsonSchemaGrader,
    LLMGrader,
    Transcript,
)


class ScoreJudge(LLMGrader):
    def __init__(self, provider, **config):
        super().__init__("judge", provider=provider, config=GraderConfig(retry_backoff_seconds=0, **config))

    def build_grading_prompt(self, transcript, task):
        return f"Grade {transcript.final_output}"

    def parse_llm_response(self, response, task):
        score = float(response)
        return score > 0.5, score, {}, "feedback"


class UnresponsiveProvider(InMemoryProvider):
    async def complete(self, prompt, **kwargs):
        await asyncio.Event().wait()


def test_llm_grader_invalid_responses_retries_until_valid():
    provider = InMemoryProvider(["not a number", "7", "0.75"])
    outcome = asyncio.run(ScoreJudge(provider).grade(Transcript(task_id="a", final_output="x"), build_task()))
    assert outcome.score == 0.75
    assert outcome.grade_level == "good"
    assert provider.prompts == ["Grade x"] * 3


def run_composite_with_judge(provider):
    judge = ScoreJudge(provider, retry_on_error=False, timeout_seconds=0.05)
    return run_trials(lambda _: "ok", graders=[CompositeGrader("all", [(ExactMatchGrader(), 1), (judge, 1)])])


def test_composite_member_exception_is_grader_error():
    batch = run_composite_with_judge(InMemoryProvider(["not a number"]))
    assert batch.grader_error_count == 1
    assert batch.infra_error_count == 0


def test_composite_judge_timeout_is_infra_error():
    batch = run_composite_with_judge(UnresponsiveProvider(["1"]))
    assert batch.grader_error_count == 0
    assert batch.infra_error_count == 1


def test_json_schema_remote_reference_is_grader_error_without_connection(provider):
    client_addresses = []

    def reject_connection(connection, client_address):
        client_addresses.append(client_address)
        return False

    provider.verify_request = reject_connection

    batch = run_trials(lambda _: {}, graders=[JsonSchemaGrader("g", schema={"$ref": provider.url})])

    assert batch.grader_error_count == 1
    assert client_addresses == []
