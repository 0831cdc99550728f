"""The grader of the cosine similarity between the embeddings of the output and of an expected text."""

import math
from collections.abc import Sequence

from tracelens.core.grader import Grader, GraderConfig, GraderType, is_built_in
from tracelens.core.outcome import Outcome
from tracelens.core.task import Task
from tracelens.core.transcript import Transcript
from tracelens.graders.base import EMPTY_OUTPUT_MESSAGE, Strings, get_expected_output, get_output_value
from tracelens.graders.comparison import list_acceptable_answers, normalize_text
from tracelens.llm.client import ClientPool, EmbeddingConfig
from tracelens.support.errors import InputError
from tracelens.support.formatting import format_score, format_value, truncate_text


class SimilarityGrader(Grader):
    """Scores the similarity to `expected` or else the task's expected output, or to the closest item of a list."""

    def __init__(
        self,
        grader_id: str = "similarity",
        *,
        embedding: EmbeddingConfig,
        expected: Strings | None = None,
        min_score: float = 0.8,
        config: GraderConfig | None = None,
        clients: ClientPool | None = None,
    ) -> None:
        super().__init__(grader_id, config)
        if not 0 <= min_score <= 1:
            raise InputError(f"The grader {grader_id!r} needs a min_score from 0 to 1, got {min_score}.")
        self.model = embedding.model
        self.expected = expected
        self.min_score = min_score
        self._client = (clients or ClientPool()).get_embedding_client(embedding)

    @property
    def grader_type(self) -> GraderType:
        return GraderType.LLM_BASED

    @property
    def time_limit(self) -> float | None:
        """None by default, because `EmbeddingConfig.timeout` covers each request."""
        return self.config.timeout_seconds if "timeout_seconds" in self.config.model_fields_set else None

    @property
    def is_score_only(self) -> bool:
        return self.min_score == 0 and is_built_in(self)

    @property
    def expectation_fields(self) -> frozenset[str] | None:
        return frozenset() if is_built_in(self) else None

    @property
    def config_fields(self) -> frozenset[str] | None:
        return frozenset() if is_built_in(self) else None

    def list_model_hashes(self) -> list[str]:
        return [self._client.config_hash]

    @property
    def reads_expected_output(self) -> bool:
        return self.expected is None

    def check_task(self, task: Task) -> None:
        if self.expected is None:
            task.validate_expected_columns()
        if not all(text.strip() for text in self._list_expected_texts(task)):
            raise InputError(f"Task {task.task_id!r}: the grader {self.grader_id!r} has a blank expected text.")

    async def grade(self, transcript: Transcript, task: Task) -> Outcome:
        output = get_output_value(transcript)
        output_text = "" if output is None else normalize_text(format_value(output))
        if not output_text.strip():
            passed = self.min_score == 0
            return self.create_outcome(transcript.transcript_id, passed, 0.0, {"similarity": 0}, EMPTY_OUTPUT_MESSAGE)
        expected_texts = self._list_expected_texts(task)
        output_vector, *expected_vectors = await self._client.embed_texts([output_text, *expected_texts])
        similarities = [_compute_cosine_similarity(output_vector, vector) for vector in expected_vectors]
        similarity = max(similarities)
        score = max(similarity, 0.0)
        passed = score >= self.min_score
        feedback = None
        if not passed:
            closest_text = truncate_text(expected_texts[similarities.index(similarity)], 200)
            feedback = (
                f"the similarity to {closest_text!r} is {format_score(similarity, self.min_score)}, "
                f"under {self.min_score:g}"
            )
        return self.create_outcome(transcript.transcript_id, passed, score, {"similarity": similarity}, feedback)

    async def after_run(self) -> None:
        await self._client.close()

    def _list_expected_texts(self, task: Task) -> list[str]:
        answers = list_acceptable_answers(get_expected_output(self.expected, task, self.grader_id))
        return [normalize_text(format_value(answer)) for answer in answers]


def _compute_cosine_similarity(first: Sequence[float], second: Sequence[float]) -> float:
    """Rounded, so that equal vectors have exactly 1."""
    return round(math.sumprod(first, second) / (math.hypot(*first) * math.hypot(*second)), 9)
