"""The gate's false positive rate, power and agent calls, compared with TraceLens 0.7.0.

Prints the tables of docs/speed.md, and writes docs/images/power.svg. It takes about 20 minutes of CPU time.
Each result is cached when it completes, so an interrupted run resumes.
"""

import argparse
import gc
import json
import multiprocessing
import os
import subprocess
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from math import sqrt
from typing import Any, NamedTuple

import environments
from markdown_table import print_table
from support.drift_simulation import simulate_drift, simulate_unchanged_saves
from support.simulation import CACHING_SCENARIOS, MODES, SCENARIOS, SuiteSpec, generate_scores, simulate_runs

CACHE_PATH = environments.INSTALL_DIRECTORY / "gate_power.json"
PLOT_PATH = environments.REPOSITORY_ROOT / "docs/images/power.svg"

# The tests, and the choice of the gate's settings, use lower seeds.
FIRST_SEED = 1_000_000
TRACEWARD_GATE = "Traceward"
FLAGS_BY_PEER_GATE = {"TraceLens 0.7.0": [], "TraceLens 0.7.0 --suite-blocking": ["--suite-blocking"]}
PEER_SEED_COUNT = 100
UNCHANGED_SAVE_COUNT = 3


class Experiment(NamedTuple):
    spec: SuiteSpec
    scenario: str
    """One of support.simulation's, `drift` or `unchanged_saves`."""
    seed_count: int
    gate: str = TRACEWARD_GATE


STANDARD_SUITE = SuiteSpec()
SLICED_SUITE = SuiteSpec(200, task_mix="uniform", slice_count=20)
STANDARD_EXPERIMENTS = {
    scenario: Experiment(STANDARD_SUITE, scenario, seed_count)
    for scenario, seed_count in zip(SCENARIOS, (1000, 1000, 600, 1000, 300), strict=True)
}
NULL_CASES = {
    "Nothing changed": STANDARD_EXPERIMENTS["unchanged"],
    "20 tasks share one random draw in each round": STANDARD_EXPERIMENTS["correlated"],
    "A 20-call outage starts at 1 call in 500, in both runs": Experiment(STANDARD_SUITE, "outage", 1000),
    "The agent caches its responses within a run": Experiment(STANDARD_SUITE, "cached", 400),
    "20 categories, and limits on cost and latency": Experiment(
        SuiteSpec(slice_count=20, limits=("cost", "latency")), "unchanged", 600
    ),
    "Three saves since the reference level": Experiment(STANDARD_SUITE, "unchanged_saves", 300),
}
REGRESSION_CASES = {
    "One stable task falls to 0": STANDARD_EXPERIMENTS["one_broken"],
    "The same among 1,000 tasks, with a baseline of 5 rounds": Experiment(SuiteSpec(1000, 5), "one_broken", 200),
    "One stable task falls to 0.3": Experiment(STANDARD_SUITE, "one_degraded", 200),
    "Five stable tasks fall to 0.4": STANDARD_EXPERIMENTS["five_flaky"],
    "Every probability is multiplied by 0.9": STANDARD_EXPERIMENTS["broad_drop"],
    "200 tasks at 0.8 in 20 categories; one category halves": Experiment(SLICED_SUITE, "slice_halved", 600),
    "Tokens rise by 50%, under a limit of 25%": Experiment(SuiteSpec(limits=("tokens",)), "tokens_rise", 100),
    "Each merge is 3% worse, and is saved; blocked within 12%": Experiment(STANDARD_SUITE, "drift", 100),
}
# Each suite has its seed count.
SUITES_BY_SIZE = {
    f"{task_count:,} tasks, baseline of {baseline_run_count}": (SuiteSpec(task_count, baseline_run_count), seed_count)
    for task_count, baseline_run_count, seed_count in (
        (5, 10, 300),
        (20, 3, 200),
        (20, 10, 200),
        (100, 3, 100),
        (100, 5, 100),
        (300, 5, 60),
        (1000, 5, 20),
    )
}
SUITE_VARIANTS = {
    "Flaky mix": (SuiteSpec(task_mix="flaky"), 100),
    "Continuous scores": (SuiteSpec(score_type="continuous"), 100),
    "10% infrastructure errors": (SuiteSpec(infra_error_rate=0.1), 100),
    "Summary baselines": (SuiteSpec(summary_baselines=True), 100),
}
SLICE_SUITES = {
    "200 tasks at 0.8, uneven categories": (replace(SLICED_SUITE, slice_layout="uneven"), 100),
    "200 tasks at 0.8, categories and 20 overlapping tags": (replace(SLICED_SUITE, slice_layout="overlapping"), 100),
    "The standard suite, 20 categories": (SuiteSpec(slice_count=20), 200),
}
OUTAGE_EXPERIMENTS = [
    Experiment(spec, "outage", 200)
    for spec in (
        SuiteSpec(outage_call_count=100, concurrency=20),
        SuiteSpec(baseline_run_count=3),
        SuiteSpec(20),
        SuiteSpec(20, outage_call_count=100, outage_probability=1 / 200, concurrency=1),
        SuiteSpec(5, outage_probability=1 / 50),
    )
]
CACHING_SUITES = {
    "100 tasks, baseline of 3": (SuiteSpec(baseline_run_count=3), 100),
    "20 tasks": (SuiteSpec(20), 200),
    "5 tasks": (SuiteSpec(5), 200),
    "20 tasks, reliable mix": (SuiteSpec(20, task_mix="reliable"), 200),
}
PLOT_SCENARIOS = ("five_flaky", "broad_drop")
PLOT_SEED_COUNT = 100

# For Traceward, a value like that of `simulate_runs`. For a peer, the fraction of runs that it blocked.
type Results = dict[Experiment, Any]
type RunExperiments = Callable[[Iterable[Experiment]], Results]


def run_experiment(experiment: Experiment) -> tuple[Experiment, Any]:
    spec, scenario, seed_count, gate = experiment
    seeds = range(FIRST_SEED, FIRST_SEED + seed_count)
    if gate != TRACEWARD_GATE:
        return experiment, run_peer_gate(experiment, seeds)
    if scenario == "drift":
        return experiment, {mode: {"blocked": simulate_drift(spec, seeds, mode == "adaptive")} for mode in MODES}
    if scenario == "unchanged_saves":
        rows = {mode: simulate_unchanged_saves(spec, seeds, mode == "adaptive", UNCHANGED_SAVE_COUNT) for mode in MODES}
        return experiment, {mode: {"blocked": row[0], "trial_count": row[1]} for mode, row in rows.items()}
    return experiment, simulate_runs(spec, scenario, seeds)


def run_peer_gate(experiment: Experiment, seeds: Iterable[int]) -> float:
    suites = [
        [scores.tolist() for scores in generate_scores(experiment.spec, experiment.scenario, seed)] for seed in seeds
    ]
    output = run_peer_script("peer_gate.py", FLAGS_BY_PEER_GATE[experiment.gate], suites)
    return float(output)


def run_peer_script(script_name: str, arguments: Sequence[str], input_value: object) -> str:
    command = [environments.INSTALL_DIRECTORY / "peers/bin/python", environments.WORKLOADS_DIRECTORY / script_name]
    return subprocess.check_output(
        [*command, *arguments], input=json.dumps(input_value), text=True, env=environments.NO_TELEMETRY_ENV
    )


def run_experiments(experiments: Iterable[Experiment], process_count: int | None) -> Results:
    """Return the result of each experiment. Those that are not cached run in `process_count` processes."""
    CACHE_PATH.parent.mkdir(exist_ok=True)
    cache = json.loads(CACHE_PATH.read_text()) if CACHE_PATH.exists() else {}
    keys = {experiment: repr(experiment) for experiment in experiments}
    pending = [experiment for experiment, key in keys.items() if key not in cache]
    with multiprocessing.Pool(process_count, initializer=gc.set_threshold, initargs=(100_000,)) as pool:
        for experiment, result in pool.imap_unordered(run_experiment, pending):
            cache[keys[experiment]] = result
            CACHE_PATH.write_text(json.dumps(cache))
    return {experiment: cache[key] for experiment, key in keys.items()}


def format_percentages(result: Any, column: str = "blocked") -> str:
    """Return the value of `column` for each of `MODES`."""
    return " / ".join(f"{100 * result[mode][column]:.1f}" for mode in MODES)


def format_adaptive_calls(result: Any) -> str:
    call_count = result["adaptive"].get("trial_count")
    return "" if call_count is None else f"{call_count:,.0f}"


def format_with_standard_error(rate: float, seed_count: int) -> str:
    return f"{100 * rate:.1f} ± {100 * sqrt(rate * (1 - rate) / seed_count):.1f}"


def print_cases(run: RunExperiments) -> None:
    for title, cases in (("False positive rate (%)", NULL_CASES), ("Power (%)", REGRESSION_CASES)):
        results = run(cases.values())
        rows = []
        for label, experiment in cases.items():
            result = results[experiment]
            rates = [format_with_standard_error(result[mode]["blocked"], experiment.seed_count) for mode in MODES]
            rows.append([label, f"{experiment.seed_count:,}", *rates, format_adaptive_calls(result)])
        print_table([title, "Seeds", "Fixed", "Adaptive", "Adaptive calls"], rows)
        print_unevaluable_rates({label: results[experiment] for label, experiment in cases.items()})


def print_unevaluable_rates(results_by_label: dict[str, Any]) -> None:
    for label, result in results_by_label.items():
        if any(result[mode].get("unevaluable") for mode in MODES):
            print(f"Unevaluable (%), {label}: {format_percentages(result, 'unevaluable')}")
    print(flush=True)


def print_suites(suites: dict[str, tuple[SuiteSpec, int]], scenarios: Sequence[str], run: RunExperiments) -> None:
    """Print the block rate in each of `scenarios`, and the agent calls in the first."""
    experiments = {
        (label, scenario): Experiment(spec, scenario, seed_count)
        for label, (spec, seed_count) in suites.items()
        for scenario in scenarios
    }
    results = run(experiments.values())
    rows = []
    for label, (_, seed_count) in suites.items():
        row_results = [results[experiments[label, scenario]] for scenario in scenarios]
        rows.append(
            [label, str(seed_count), *map(format_percentages, row_results), format_adaptive_calls(row_results[0])]
        )
    print_table(["% blocked, fixed / adaptive", "Seeds", *scenarios, f"Adaptive calls, {scenarios[0]}"], rows)
    print_unevaluable_rates({", ".join(key): results[experiment] for key, experiment in experiments.items()})


def print_outages(run: RunExperiments) -> None:
    rows = []
    for experiment, result in run(OUTAGE_EXPERIMENTS).items():
        spec = experiment.spec
        label = f"{spec.task_count} tasks, baseline of {spec.baseline_run_count}"
        outage = [str(spec.outage_call_count), f"1/{1 / spec.outage_probability:.0f}", str(spec.concurrency)]
        percentages = [format_percentages(result, column) for column in ("blocked", "unevaluable")]
        rows.append([label, *outage, *percentages, format_adaptive_calls(result)])
    outage_header = ["Calls per outage", "Start probability per call", "Concurrency"]
    print_table(["Fixed / adaptive", *outage_header, "% blocked", "% unevaluable", "Adaptive calls"], rows)


def build_peer_experiment(scenario: str, gate: str) -> Experiment:
    return Experiment(STANDARD_SUITE, scenario, PEER_SEED_COUNT, gate)


def print_peer_rates(run: RunExperiments) -> None:
    environments.install_peers()
    rows = []
    for gate in FLAGS_BY_PEER_GATE:
        results = run(build_peer_experiment(scenario, gate) for scenario in SCENARIOS)
        rows.append([gate, *(f"{100 * rate:.0f}" for rate in results.values())])
    print_table(["% blocked", *SCENARIOS], rows)


def run_plot_experiments(scenario: str, run: RunExperiments) -> list[Any]:
    """Return the results for 1 to 5 runs."""
    specs = [SuiteSpec(candidate_run_count=run_count) for run_count in range(1, STANDARD_SUITE.candidate_run_count)]
    experiments = [Experiment(spec, scenario, PLOT_SEED_COUNT) for spec in specs]
    return list(run([*experiments, STANDARD_EXPERIMENTS[scenario]]).values())


def build_power_curves(scenario: str, run: RunExperiments) -> dict[str, list[tuple[float, float]]]:
    """Return each gate's points: (agent calls in the scenario `unchanged`, power in `scenario`)."""
    result_pairs = list(zip(run_plot_experiments("unchanged", run), run_plot_experiments(scenario, run), strict=True))
    curves = {
        f"Traceward, {mode}": [(null[mode]["trial_count"], result[mode]["blocked"]) for null, result in result_pairs]
        for mode in MODES
    }
    peer_call_count = STANDARD_SUITE.task_count * STANDARD_SUITE.candidate_run_count
    for experiment, power in run(build_peer_experiment(scenario, gate) for gate in FLAGS_BY_PEER_GATE).items():
        curves[experiment.gate] = [(peer_call_count, power)]
    return curves


def write_plot(run: RunExperiments) -> None:
    environments.install_peers()
    curves_by_scenario = {scenario: build_power_curves(scenario, run) for scenario in PLOT_SCENARIOS}
    run_peer_script("plot.py", [str(PLOT_PATH)], curves_by_scenario)


SECTIONS: dict[str, Callable[[RunExperiments], None]] = {
    "cases": print_cases,
    "sizes": partial(print_suites, SUITES_BY_SIZE, SCENARIOS),
    "variants": partial(print_suites, SUITE_VARIANTS, SCENARIOS),
    "slices": partial(print_suites, SLICE_SUITES, ("unchanged", "slice_halved")),
    "outages": print_outages,
    "caching": partial(print_suites, CACHING_SUITES, CACHING_SCENARIOS),
    "peers": print_peer_rates,
    "plot": write_plot,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", choices=SECTIONS, help="the sections to measure (default: all)")
    parser.add_argument("--processes", type=int, help="the number of worker processes (default: one per core)")
    parser.add_argument("--clear-cache", action="store_true", help="discard the results of earlier invocations")
    arguments = parser.parse_args()
    if arguments.clear_cache:
        CACHE_PATH.unlink(missing_ok=True)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # for the workers, whose matrices are too small to share
    for section in arguments.sections or SECTIONS:
        SECTIONS[section](partial(run_experiments, process_count=arguments.processes))


if __name__ == "__main__":
    main()
