"""Seeded sequences of merges, each gated by the real rules and followed by a save of new baselines."""

import numpy as np

from support.simulation import TASK_MIXES, build_baselines, compute_status, run_trials
from tracelens.gate.drift import check_drift
from tracelens.gate.improvements import find_improved_metrics, raise_reference_levels
from tracelens.gate.policy import GatePolicy


class MergeSequence:
    """A suite of binary tasks. Each `level` is a factor on the pass rates that the suite starts with."""

    def __init__(self, spec, seed):
        self._spec = spec
        self._rng = np.random.default_rng(seed)
        groups = np.array(TASK_MIXES[spec.task_mix])
        quantiles = (np.arange(spec.task_count) + 0.5) / spec.task_count
        group_indexes = self._rng.permutation(np.searchsorted(np.cumsum(groups[:, 0]), quantiles))
        self._pass_rates = self._rng.uniform(groups[group_indexes, 1], groups[group_indexes, 2])
        self.baselines = self._measure_baselines(1.0)

    def run_gate(self, level, adaptive):
        """Return whether a run is blocked, and its number of trials."""
        scores = self._draw_scores(level, self._spec.candidate_run_count)

        def draw_score(task_index, run_index):
            return float(self._rng.random() < level * self._pass_rates[task_index])

        run_metrics, policy = run_trials(self.baselines, scores, adaptive, draw_score=draw_score)
        is_blocked = compute_status(run_metrics, self.baselines, policy) == "blocked"
        is_blocked = is_blocked or bool(check_drift(run_metrics, self.baselines, policy).reasons)
        return is_blocked, run_metrics.count_trial_kinds().total()

    def save_baselines(self, level):
        """Save a new run without the checks of `baseline save`, so that only the gate can stop a sequence."""
        improved_names = find_improved_metrics(self.baselines.values(), GatePolicy())
        for task_id, measured in self._measure_baselines(level).items():
            self.baselines[task_id].replace_values(measured.metrics)
        return raise_reference_levels(self.baselines.values(), GatePolicy(), improved_names)

    def _measure_baselines(self, level):
        return build_baselines(self._draw_scores(level, self._spec.baseline_run_count), summary_only=False)

    def _draw_scores(self, level, run_count):
        return (self._rng.random((self._spec.task_count, run_count)) < level * self._pass_rates[:, None]).astype(float)


def simulate_drift(spec, seeds, adaptive, decrease_per_merge=0.03, max_decrease=0.12):
    """Return the fraction of sequences in which a merge is blocked that is within `max_decrease` of the start."""
    stopped_count = 0
    for seed in seeds:
        sequence = MergeSequence(spec, seed)
        level = 1 - decrease_per_merge
        while level >= 1 - max_decrease:
            is_blocked, _ = sequence.run_gate(level, adaptive)
            if is_blocked:
                stopped_count += 1
                break
            sequence.save_baselines(level)
            level *= 1 - decrease_per_merge
    return stopped_count / len(seeds)


def simulate_unchanged_saves(spec, seeds, adaptive, save_count, run_count=1):
    """Return the fraction of blocked runs of an unchanged agent after `save_count` saves, and their mean trials."""
    rows = []
    for seed in seeds:
        sequence = MergeSequence(spec, seed)
        for _ in range(save_count):
            sequence.save_baselines(1.0)
        rows += [sequence.run_gate(1.0, adaptive) for _ in range(run_count)]
    return tuple(np.mean(rows, axis=0).tolist())
