"""`tracelens reconcile`, and its alias `calibrate`"""

import argparse
from collections.abc import Collection
from pathlib import Path

from pydantic import BaseModel

from tracelens.calibration.analysis import CalibrationAnalyzer, CalibrationResult, apply_grader_outcomes
from tracelens.calibration.worksheet import read_worksheet
from tracelens.cli.console import print_escaped
from tracelens.cli.event_loop import run_coroutine
from tracelens.core.grader import Grader, run_grader
from tracelens.core.outcome import Outcome
from tracelens.core.task import EvalSet
from tracelens.core.transcript import Transcript
from tracelens.loaders.eval_sets import load_eval_set
from tracelens.pipeline.factories import add_import_root, build_graders
from tracelens.pipeline.outputs import validate_output_paths, write_record
from tracelens.reporting.metric_formatting import format_decimal
from tracelens.support.errors import InputError
from tracelens.support.formatting import format_count, format_list, format_percent, truncate_text
from tracelens.support.json_reader import read_json
from tracelens.support.validation import validate_model


def configure_parser(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("--annotations", type=Path, required=True, metavar="PATH", help="the completed worksheet, JSON or CSV")
    add_argument("--threshold", type=float, default=0.7, help="the minimum correlation to pass (default: 0.7)")
    add_argument("--output", type=Path, metavar="PATH", help="write the agreement statistics as JSON")
    source_group = parser.add_mutually_exclusive_group()
    source_group.add_argument("--results", type=Path, metavar="PATH", help="the grader's outcomes, by task id")
    source_group.add_argument("--transcripts", type=Path, metavar="PATH", help="transcripts to grade, by task id")
    add_argument("--grader", metavar="CLASS", help="with --transcripts: the grader's import path")
    add_argument("--samples", type=Path, metavar="PATH", help="with --transcripts: the eval set")
    parser.set_defaults(execute=reconcile_grades)


def reconcile_grades(arguments: argparse.Namespace) -> int:
    analyzer = CalibrationAnalyzer(arguments.threshold)
    validate_output_paths(
        [arguments.output], [arguments.annotations, arguments.results, arguments.transcripts, arguments.samples]
    )
    grading_options = (arguments.transcripts, arguments.grader, arguments.samples)
    if any(grading_options) and not all(grading_options):
        raise InputError("--transcripts, --grader and --samples must be passed together.")
    items = read_worksheet(arguments.annotations)
    if arguments.results:
        items = apply_grader_outcomes(items, _read_records_by_task(arguments.results, Outcome))
    elif arguments.transcripts:
        annotated_task_ids = {item.task_id for item in items if item.human_score is not None}
        items = apply_grader_outcomes(items, _grade_transcripts_file(arguments, annotated_task_ids))
    result = analyzer.analyze_worksheet(items)
    if arguments.output:
        write_record(arguments.output, result)
    lines = _format_verdict(result)
    if result.sample_count:
        lines += _format_statistics(result) + _format_disagreements(result)
    print_escaped(*lines)
    return result.exit_code


def _read_records_by_task[Model: BaseModel](path: Path, model: type[Model]) -> dict[str, Model]:
    document = read_json(path)
    if not isinstance(document, dict) or "task_summaries" in document or "trials" in document:
        raise InputError(
            f"{path} must map each task id to one {model.__name__}. A worksheet from `sample` needs no such file."
        )
    return {task_id: validate_model(model, entry, f"{path}, task {task_id!r}") for task_id, entry in document.items()}


def _grade_transcripts_file(arguments: argparse.Namespace, task_ids: Collection[str]) -> dict[str, Outcome]:
    all_transcripts = _read_records_by_task(arguments.transcripts, Transcript)
    transcripts = {task_id: transcript for task_id, transcript in all_transcripts.items() if task_id in task_ids}
    add_import_root(Path())
    grader = build_graders([arguments.grader])[0]
    eval_set = load_eval_set(arguments.samples)
    return run_coroutine(_grade_transcripts(grader, transcripts, eval_set), owns_process=arguments.owns_process)


async def _grade_transcripts(
    grader: Grader, transcripts: dict[str, Transcript], eval_set: EvalSet
) -> dict[str, Outcome]:
    tasks = {task.task_id: task for task in eval_set.tasks}
    if missing_ids := sorted(transcripts.keys() - tasks.keys()):
        raise InputError(f"--samples does not contain these tasks: {format_list(missing_ids)}.")
    outcomes = {}
    for task_id, transcript in transcripts.items():
        outcomes[task_id] = await run_grader(grader, transcript, tasks[task_id])
    await grader.after_run()
    return outcomes


def _format_verdict(result: CalibrationResult) -> list[str]:
    relation = "reaches" if result.is_calibrated else "is below"
    reason = result.reason or f"the correlation {relation} the threshold of {result.threshold:g}"
    return [
        f"{result.status.replace('_', ' ').upper()}: {reason}",
        f"  {format_count(result.sample_count, 'row')} compared, {result.skipped_rows:,} skipped for lack of a score",
    ]


def _format_statistics(result: CalibrationResult) -> list[str]:
    lines = []
    interval = result.pearson_interval
    if interval:
        pearson = f"Pearson r {format_decimal(result.pearson_r)} (95% interval {interval[0]:.2f} to {interval[1]:.2f})"
        lines.append(f"  {pearson}, Spearman {format_decimal(result.spearman_rho)}")
    agreement = format_percent(result.pass_fail_agreement)
    lines.append(f"  Pass/fail agreement {agreement}, kappa {format_decimal(result.cohens_kappa)}")
    bias = result.grader_bias or 0
    lines.append(f"  Bias {bias:+.3f} (grader minus human), mean absolute error {format_decimal(result.mae)}")
    if interval and not result.reason and interval[0] < result.threshold < interval[1]:
        lines.append("  The interval spans the threshold, so more rows could change this verdict.")
    return lines


def _format_disagreements(result: CalibrationResult) -> list[str]:
    if not result.worst_disagreements:
        return []
    lines = ["", "Worst disagreements:"]
    for pair in result.worst_disagreements:
        scores = f"grader {pair.grader_score:.2f}, human {pair.human_score:.2f}"
        notes = f"  ({truncate_text(pair.notes, 100)})" if pair.notes else ""
        lines.append(f"  {truncate_text(pair.task_id, 80)}  {scores}{notes}")
    return lines
