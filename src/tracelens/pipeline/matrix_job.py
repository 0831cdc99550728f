"""Runs the variants of a matrix on one eval set, interleaved, and ranks them."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from tracelens.execution.interleaving import Interleaver
from tracelens.gate.policy import DEFAULT_MAX_ERROR_RATE
from tracelens.pipeline.adapter_factory import add_adapter_arguments
from tracelens.pipeline.inputs import read_eval_set
from tracelens.pipeline.job import NotifyCallback
from tracelens.pipeline.matrix_settings import Variant
from tracelens.pipeline.outputs import write_record, write_text
from tracelens.pipeline.run_job import RunJob, create_run_job
from tracelens.pipeline.settings import BaselineSettings, OutputSettings, RunSettings
from tracelens.reporting.matrix_report import render_matrix_html, render_matrix_markdown
from tracelens.results.matrix import MatrixResults, VariantRun, rank_variants
from tracelens.results.models import ReportData
from tracelens.support.errors import InputError
from tracelens.support.files import ensure_writable

# A matrix ranks its variants against each other, with the same trials for all.
_UNGATED_SETTINGS = {
    "baseline": BaselineSettings(),
    "adaptive": False,
    "min_score": None,
    "max_error_rate": None,
    "slice_floors": {},
    "shard": None,
}


class MatrixJob:
    """Validates every variant before the first agent call. Each gets a subdirectory of `output_directory`."""

    def __init__(self, settings: RunSettings, output_directory: Path, metric: str, notify: NotifyCallback) -> None:
        if not settings.matrix:
            raise InputError("The config file has no matrix. Add one, such as matrix: {model: [gpt-4.1, gpt-5]}.")
        self._settings = settings
        self._output_directory = output_directory.absolute()  # an agent may change the working directory
        self._metric = metric
        eval_set = read_eval_set(settings)
        self._jobs: dict[str, RunJob] = {}
        for variant in settings.matrix:
            try:
                self._jobs[variant.name] = create_run_job(self._build_settings(variant), notify, eval_set)
            except InputError as error:
                raise InputError(f"Variant {variant.name}: {error}") from error
        ensure_writable(self._output_directory / "matrix.json")
        self.max_trial_count = sum(job.max_trial_count for job in self._jobs.values())
        self.on_progress: Callable[[int, int], object] = lambda finished_count, total_count: None
        self._finished_count = 0

    async def run(self) -> MatrixResults:
        max_error_rate = self._settings.max_error_rate
        if max_error_rate is None:
            max_error_rate = DEFAULT_MAX_ERROR_RATE
        runs_by_name = {
            name: VariantRun(results, sum(len(task.agent_errors) for task in job.run_metrics.tasks.values()))
            for (name, job), results in zip(self._jobs.items(), await self._run_variants(), strict=True)
        }
        results = rank_variants(runs_by_name, self._metric, max_error_rate)
        write_record(self._output_directory / "matrix.json", results)
        write_text(self._output_directory / "matrix.md", render_matrix_markdown(results))
        write_text(self._output_directory / "matrix.html", render_matrix_html(results))
        return results

    async def _run_variants(self) -> list[ReportData]:
        interleaver = Interleaver(self._settings.max_concurrency)
        with ExitStack() as stack:
            sessions = [stack.enter_context(job.open_session()) for job in self._jobs.values()]
            runs = []
            for job, session in zip(self._jobs.values(), sessions, strict=True):
                job.on_progress = self._count_finished_trial
                session.wrap_executor = interleaver.add_run
                runs.append(asyncio.create_task(job.run_session(session)))
            try:
                results = await asyncio.gather(*runs)
            finally:
                for run in runs:
                    run.cancel()
                await asyncio.wait(runs)
            # A variant whose checkpoint is finished would run again when the others resume.
            are_all_complete = all(session.is_complete for session in sessions)
            for session in sessions:
                session.is_complete = are_all_complete
        return results

    def _count_finished_trial(self, _finished_count: int, _total_count: int) -> None:
        self._finished_count += 1
        self.on_progress(self._finished_count, self.max_trial_count)

    def _build_settings(self, variant: Variant) -> RunSettings:
        directory = self._output_directory / variant.name
        outputs = OutputSettings(
            results=directory / "results.json", html_report=directory / "report.html", trials=directory / "trials.json"
        )
        checkpoint = self._settings.checkpoint
        fields = {
            "adapter": add_adapter_arguments(variant.adapter or self._settings.adapter, variant.arguments),
            "outputs": outputs,
            "checkpoint": checkpoint and checkpoint.with_stem(f"{checkpoint.stem}-{variant.name}"),
        }
        return self._settings.model_copy(update=_UNGATED_SETTINGS | fields)
