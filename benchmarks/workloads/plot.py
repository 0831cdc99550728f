"""Plots power against agent calls, and writes the SVG to the path in the first argument.

Standard input is JSON of the form {scenario: {gate: [[agent calls, power], ...]}}.
"""

import json
import sys

from matplotlib import pyplot

TITLES = {
    "five_flaky": "five_flaky: five stable tasks drop to 0.4",
    "broad_drop": "broad_drop: pass rates drop by a tenth",
}
LINE_STYLES = ("o-", "s-", "X", "P")


def plot_scenario(axes, scenario, points_by_gate):
    for line_style, (gate, points) in zip(LINE_STYLES, points_by_gate.items(), strict=True):
        call_counts = [call_count for call_count, _ in points]
        power_percentages = [100 * power for _, power in points]
        axes.plot(call_counts, power_percentages, line_style, label=gate)
    axes.set(title=TITLES[scenario], xlabel="agent calls for an unchanged agent", xlim=(0, 530), ylim=(0, 104))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def main():
    # The fixed salt, and the omitted date below, make the file reproducible.
    pyplot.rcParams |= {"svg.hashsalt": "traceward", "svg.fonttype": "none", "font.family": "sans-serif"}
    figure, subplots = pyplot.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
    for axes, (scenario, points_by_gate) in zip(subplots, json.load(sys.stdin).items(), strict=True):
        plot_scenario(axes, scenario, points_by_gate)
    subplots[0].set_ylabel("power (%)")
    figure.legend(*subplots[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(sys.argv[1], metadata={"Date": None})


if __name__ == "__main__":
    main()
