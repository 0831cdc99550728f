"""Validates output paths before any work is done, and writes reports atomically with secrets redacted."""

from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel

from tracelens.core.serialization import encode_record
from tracelens.pipeline.settings import OutputSettings, RunSettings
from tracelens.reporting.formats import render_results
from tracelens.results.models import ReportData
from tracelens.support.errors import InputError
from tracelens.support.files import ensure_writable, write_atomically
from tracelens.support.json_layout import collapse_number_arrays
from tracelens.support.redaction import redact_bytes, redact_text


def validate_output_settings(settings: RunSettings) -> None:
    """Raise `InputError` if an output is not writable, or would overwrite an input or another output."""
    input_paths = {
        "eval set": settings.eval_set,
        "baselines": settings.baseline.file,
        "decision spec": settings.decision_spec,
    }
    labels_by_path = {path.resolve(): label for label, path in input_paths.items() if path}
    for setting_name, path in [*settings.outputs, ("checkpoint", settings.checkpoint)]:
        if path is None:
            continue
        label = setting_name.replace("_", " ")
        first_label = labels_by_path.setdefault(path.resolve(), label)
        if first_label != label and not path.is_char_device():
            raise InputError(
                f"{path} is named for both the {first_label} and the {label}. Choose another path for the {label}."
            )
        ensure_writable(path)


def validate_output_paths(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Raise `InputError` if a path in `outputs` is not writable, or is also in `inputs`."""
    input_paths = {path.resolve() for path in inputs if path}
    for path in filter(None, outputs):
        if path.resolve() in input_paths:
            raise InputError(f"{path} is an input of this command, and would be overwritten. Choose another path.")
        ensure_writable(path)


def write_reports(results: ReportData, outputs: OutputSettings) -> None:
    if outputs.results:
        write_record(outputs.results, results)
    paths_by_format = {"markdown": outputs.report, "html": outputs.html_report, "junit": outputs.junit}
    for report_format, path in paths_by_format.items():
        if path:
            write_text(path, render_results(results, report_format))


def write_text(path: Path, text: str) -> None:
    write_atomically(path, redact_text(text))


def write_record(path: Path, record: BaseModel) -> None:
    write_atomically(path, redact_bytes(collapse_number_arrays(encode_record(record, indent=2))) + b"\n")
