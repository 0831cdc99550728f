"""The Python API for building and rendering a report from a `TrialBatch`."""

import io
from collections.abc import Sequence

from tracelens.core.run_metrics import RunMetrics
from tracelens.core.serialization import encode_record
from tracelens.core.trial import TrialBatch
from tracelens.reporting import templating, terminal
from tracelens.results.aggregation import CONSISTENCY_K_VALUES, K_VALUES, DetailCollector, summarize_run
from tracelens.results.examples import TrialSpool
from tracelens.results.models import ReportData
from tracelens.support.redaction import redact_bytes


class ReportGenerator:
    """`k_values` selects the pass@k rates to report, and `consistency_k_values` the pass^k rates."""

    def __init__(
        self, k_values: Sequence[int] | None = None, consistency_k_values: Sequence[int] | None = None
    ) -> None:
        self.k_values = k_values or K_VALUES
        self.consistency_k_values = consistency_k_values or CONSISTENCY_K_VALUES

    def build_report(self, batch: TrialBatch) -> ReportData:
        metrics = RunMetrics.from_provenance(batch.provenance)
        if batch.provenance:
            metrics.select_grader_metrics(batch.provenance.measurement.graders)
        collector = DetailCollector(TrialSpool(io.BytesIO()))
        for trial in batch.trials:
            kind = metrics.add_trial(trial)
            collector.add_trial(trial, kind, redact_bytes(encode_record(trial)))
        metrics.assign_slices(batch.tasks)
        results = summarize_run(metrics, batch.provenance, self.k_values, self.consistency_k_values)
        collector.populate_results(results, batch.tasks)
        return results

    def render_markdown(self, report: ReportData) -> str:
        return templating.render_markdown(report)

    def render_html(self, report: ReportData) -> str:
        return templating.render_html(report)

    def render_ci_summary(self, report: ReportData) -> str:
        return terminal.render_ci_summary(report)
