"""The hints that follow a run's summary: the next command to run, given the verdict."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tracelens.baselines.records import TaskBaseline
from tracelens.baselines.storage import read_baselines
from tracelens.cli.console import format_command
from tracelens.gate.verdict import GateStatus, GateVerdict, TaskOutcome
from tracelens.pipeline.save_checks import SaveCheck, has_blocking_total
from tracelens.pipeline.settings import RunSettings, read_config
from tracelens.results.models import ReportData
from tracelens.results.ranking import group_regressions, select_tasks_below_floors
from tracelens.support.errors import InputError
from tracelens.support.formatting import escape_control_characters

_OUTCOMES_WITHOUT_USABLE_BASELINE = (
    TaskOutcome.NO_BASELINE,
    TaskOutcome.TASK_CONTENT_CHANGED,
    TaskOutcome.NO_COMPARABLE_METRICS,
)
_MAX_REGRESSED_TASK_IDS = 8
# Higher, because without the ids the command would also replace the baselines of all other tasks.
_MAX_NEW_TASK_IDS = 100
_MAX_INSPECTED_TASKS = 3
# For a larger suite, reading the baselines only for a hint would add a third to the harness time.
_MAX_PRECHECKED_TASKS = 1000
_REASON_PLACEHOLDER = "TEXT"


@dataclass(frozen=True)
class HintBuilder:
    """Builds hints for the run that was started with `argv`. A suggested command can be pasted into a shell."""

    argv: list[str]
    settings: RunSettings
    config_path: Path | None

    def build_hints(self, results: ReportData) -> list[str]:
        gate = results.gate or GateVerdict()
        if gate.changed_graders and (save_command := self._format_save_command(results)):
            return [f"Next: if the graders changed on purpose, save the baselines again: {save_command}"]
        groups = group_regressions(gate)
        blocking_task_ids = [task.task_id for task, _ in groups.blocking]
        has_suite_block = has_blocking_total(gate)
        has_regression = bool(blocking_task_ids) or has_suite_block
        if not has_regression and (save_hint := self._build_new_baselines_hint(results, gate)):
            return [save_hint]
        if gate.status is GateStatus.PASSED:
            return ["Next: merge the change."]
        if gate.runs_needed and not has_regression:
            if self._subcommand == "run":
                return [f"Next: {self._format_rerun_command('--num-runs', gate.runs_needed)}"]
            return [f"Next: run the agent again with --num-runs {gate.runs_needed}."]

        hints = self._build_inspect_hints(results, gate)
        if has_regression:
            task_ids = [] if has_suite_block else _select_task_ids(blocking_task_ids, _MAX_REGRESSED_TASK_IDS)
            if results.stopped_early and len(groups.unconfirmed) > _MAX_REGRESSED_TASK_IDS:
                task_ids = []  # the rerun may confirm any of these
            if save_command := self._format_save_command(results, task_ids):
                hints.append(f"If the change is intended: {save_command}")
        return hints or ["Next: resolve the reasons above, and run again."]

    @property
    def _subcommand(self) -> str:
        return next(argument for argument in self.argv if not argument.startswith("-"))  # --debug may precede it

    def _build_new_baselines_hint(self, results: ReportData, gate: GateVerdict) -> str | None:
        """Return the hint for a run with tasks that have no usable baseline, if saving one is the next step."""
        if gate.status is GateStatus.NOT_REQUESTED:
            description = "if these results are good, keep them as baselines"
            task_ids = []
        else:
            new_task_ids = gate.task_ids(*_OUTCOMES_WITHOUT_USABLE_BASELINE)
            if not new_task_ids or results.is_below_min_score or any(floor.blocking for floor in gate.slice_floors):
                return None
            description = "if these results are good, store their baselines"
            if gate.status is GateStatus.PASSED:
                description = "gate the new tasks too"
            task_ids = _select_task_ids(new_task_ids, _MAX_NEW_TASK_IDS) if gate.checked else []
        save_command = self._format_save_command(results, task_ids, has_all_rounds=bool(task_ids))
        return save_command and f"Next: {description}: {save_command}"

    def _build_inspect_hints(self, results: ReportData, gate: GateVerdict) -> list[str]:
        """Return the commands that show the trials behind the verdict. Each one selects at least one trial."""
        groups = group_regressions(gate)
        task_ids = [task.task_id for task, _ in groups.blocking]
        summaries = results.task_summaries
        if not results.is_below_min_score:
            summaries = select_tasks_below_floors(gate, summaries)
        if not task_ids and summaries:
            summaries = sorted(summaries, key=lambda summary: summary.mean_score or 0)
            task_ids = [summary.task_id for summary in summaries if summary.sample_size]
        elif not task_ids:
            task_ids = [task.task_id for task, _ in groups.unconfirmed]
        has_failures = any(summary.pass_count < summary.sample_size for summary in results.task_summaries)

        commands = []
        if results.excluded_count and gate.status is not GateStatus.BLOCKED:
            commands.append(self._format_inspect_command("--kind", "infra", "grader"))
        if task_ids:
            task_ids = _select_task_ids(task_ids[:_MAX_INSPECTED_TASKS], _MAX_INSPECTED_TASKS)
            arguments = _build_task_id_arguments(task_ids)
            if not any(summary.cause for summary in results.task_summaries if summary.task_id in task_ids):
                arguments.append("--all")
            commands.append(self._format_inspect_command(*arguments))
        elif has_failures:
            commands.append(self._format_inspect_command())
        return [f"{label}: {command}" for label, command in zip(("Next", "Then"), commands, strict=False)]

    def _format_rerun_command(self, *extra_arguments: object) -> str:
        return format_command(*self.argv, *extra_arguments)

    def _format_inspect_command(self, *arguments: str) -> str:
        """Return the `inspect` command, after a rerun that saves the trials if this run did not."""
        if trials_path := self.settings.outputs.trials:
            return format_command("inspect", trials_path, *arguments)
        # The input of `regrade` is often named trials.json, and cannot be overwritten.
        trials_path = Path("regraded-trials.json" if self._subcommand == "regrade" else "trials.json")
        rerun_command = self._format_rerun_command("--save-trials", trials_path)
        return f"{rerun_command}; {format_command('inspect', trials_path, *arguments)}"

    def _format_save_command(
        self, results: ReportData, task_ids: Sequence[str] = (), has_all_rounds: bool = False
    ) -> str | None:
        """Return the `baseline save` command, after any rerun that it needs, or None if it would save nothing.

        `has_all_rounds` states that an adaptive run does not stop early for `task_ids`.
        """
        results_path = self.settings.outputs.results or Path("results.json")
        baselines_path = self.settings.baseline.file or Path("baselines.json")
        rerun_arguments: list[object] = [] if self.settings.outputs.results else ["--output", results_path]
        if results.stopped_early and not has_all_rounds:
            if self._subcommand != "run":
                return None
            rerun_arguments.append("--no-adaptive")
            results = results.model_copy(update={"call_budget": None})

        arguments: list[object] = ["--results", results_path, "--baselines-file", baselines_path]
        save_settings = RunSettings()
        if config_settings := self._read_config_with_paths(results_path, baselines_path):
            arguments = ["--config", self.config_path]
            save_settings = config_settings
        arguments += _build_task_id_arguments(task_ids)
        try:
            baselines = _read_stored_baselines(baselines_path, results)
            check = SaveCheck(results, baselines, task_ids, save_settings.gate_policy)
        except InputError:
            return None
        summaries = check.select_savable_summaries()
        if not summaries:
            return None
        if not task_ids and check.describe_regression(summaries):
            arguments += ["--reason", _REASON_PLACEHOLDER]
        command = format_command("baseline", "save", *arguments)
        return f"{self._format_rerun_command(*rerun_arguments)}; {command}" if rerun_arguments else command

    def _read_config_with_paths(self, results_path: Path, baselines_path: Path) -> RunSettings | None:
        """Return the settings of the config file, if it has these two paths."""
        if self.config_path is None:
            return None
        try:
            settings = read_config(self.config_path)
        except InputError:  # the agent may have changed the working directory
            return None
        has_paths = settings.outputs.results == results_path and settings.baseline.file == baselines_path
        return settings if has_paths else None


def _read_stored_baselines(path: Path, results: ReportData) -> dict[str, TaskBaseline]:
    """Return no baselines for a large run that exits with 0. If its save needs `--reason`, that command says so."""
    if results.total_tasks > _MAX_PRECHECKED_TASKS and not (results.gate and results.gate.exit_code):
        return {}
    return read_baselines(path) if path.exists() else {}


def _select_task_ids(task_ids: list[str], max_count: int) -> list[str]:
    """Return `task_ids`, or none, which selects all tasks, if they are too many or one cannot be printed verbatim."""
    is_printable = all(escape_control_characters(task_id) == task_id for task_id in task_ids)
    return task_ids if is_printable and len(task_ids) <= max_count else []


def _build_task_id_arguments(task_ids: Sequence[str]) -> list[str]:
    if any(task_id.startswith("-") for task_id in task_ids):  # argparse would parse such an id as a flag
        return [f"--task-id={task_id}" for task_id in task_ids]
    return ["--task-id", *task_ids] if task_ids else []
