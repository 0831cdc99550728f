"""Grades the recorded airline conversations of tau2-bench with assertions, and compares with the benchmark's reward.

The same rules generate every task's assertions, and no model is called. DIRECTORY has airline-tasks.jsonl and
airline-conversations.jsonl.gz.
"""

import argparse
import gzip
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path

from markdown_table import print_table

# These tools do not change the database, from which the benchmark computes its reward.
READ_ONLY_TOOLS = (
    "calculate",
    "get_flight_status",
    "get_reservation_details",
    "get_user_details",
    "list_all_airports",
    "search_direct_flight",
    "search_onestop_flight",
    "transfer_to_human_agents",
)
WRITE_TOOLS = (
    "book_reservation",
    "cancel_reservation",
    "send_certificate",
    "update_reservation_baggages",
    "update_reservation_flights",
    "update_reservation_passengers",
)
STATED_AMOUNT = re.compile(r"Agent (?:communicate[sd]?|mentions) .*?\$(\d[\d,]*\d|\d)")
RUN_ARGUMENTS = "run --eval-set tasks.json --adapter replay_agent.ReplayAgent --num-runs 4 --save-trials trials.json"


def build_reference_assertions(task: dict) -> list[dict]:
    """Require the task's reference calls as they are, and allow any others."""
    return [
        {
            "type": "tool_calls",
            "expected": task["expected_tool_calls"],
            "allowed_tools": [*READ_ONLY_TOOLS, *WRITE_TOOLS],
        }
    ]


def build_write_assertions(task: dict) -> list[dict]:
    """Require exactly the reference calls that change the database."""
    expected_calls = [call for call in task["expected_tool_calls"] if call["name"] in WRITE_TOOLS]
    allowed_tools = list(READ_ONLY_TOOLS)
    return [
        {"type": "tool_calls", "expected": expected_calls, "allowed_tools": allowed_tools, "ignore_failed_calls": True}
    ]


def build_write_and_amount_assertions(task: dict) -> list[dict]:
    """Also require each amount that a criterion says the agent states, with or without thousands separators."""
    matches = filter(None, map(STATED_AMOUNT.match, task["criteria"]))
    amounts = [int(match[1].replace(",", "")) for match in matches]
    amount_assertions = [
        {"type": "contains", "any_of": [f"{amount}", f"{amount:,}"], "scope": "conversation"} for amount in amounts
    ]
    return build_write_assertions(task) + amount_assertions


RULES = {
    "All reference calls": build_reference_assertions,
    "Exactly the writes": build_write_assertions,
    "Exactly the writes, and the stated amounts": build_write_and_amount_assertions,
}


def grade_conversations(data_directory: Path, build_assertions: Callable[[dict], list[dict]]) -> list[dict]:
    """Return the trials of a `tracelens run` that replays each conversation."""
    task_lines = (data_directory / "airline-tasks.jsonl").read_text("utf-8").splitlines()
    tasks = [
        {"task_id": task["task_id"], "input": task["user_scenario"], "assertions": build_assertions(task)}
        for task in map(json.loads, task_lines)
    ]
    conversations_by_task = defaultdict(list)
    with gzip.open(data_directory / "airline-conversations.jsonl.gz") as lines:
        for conversation in map(json.loads, lines):
            conversations_by_task[conversation["task_id"]].append(conversation)
    with tempfile.TemporaryDirectory() as directory:
        shutil.copy(Path(__file__).parent / "workloads/replay_agent.py", directory)
        Path(directory, "tasks.json").write_text(json.dumps({"tasks": tasks}))
        Path(directory, "conversations.json").write_text(json.dumps(conversations_by_task))
        command = [sys.executable, "-m", "tracelens", *RUN_ARGUMENTS.split()]
        process = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
        if process.returncode:
            raise SystemExit(f"`tracelens {RUN_ARGUMENTS}` exited with code {process.returncode}:\n{process.stderr}")
        return json.loads(Path(directory, "trials.json").read_text("utf-8"))["trials"]


def get_verdicts(trial: dict) -> tuple[bool, bool]:
    """Return whether the assertions passed, and whether the benchmark did."""
    outcomes = trial["outcomes"]
    if not outcomes or any(outcome["grader_error"] for outcome in outcomes):
        raise SystemExit(f"A trial of task {trial['task_id']} was not graded: {trial['error_message'] or outcomes}")
    return all(outcome["passed"] for outcome in outcomes), trial["transcript"]["metadata"]["reward"]


def get_trial_key(trial: dict) -> tuple[str, int]:
    return trial["task_id"], trial["transcript"]["metadata"]["trial"]


def classify_disagreement(trial: dict, strictest_trial: dict) -> str:
    """Name the checks that fail `trial` or, if it passes, those that fail the same conversation under the last rule."""
    passed, _ = get_verdicts(trial)
    failures = [outcome for outcome in (strictest_trial if passed else trial)["outcomes"] if not outcome["passed"]]
    feedback = " ".join(outcome["feedback"].partition("\n")[0] for outcome in failures)
    missing_tools = set(re.findall(r"expected a call of (\w+)", feedback))
    if not passed and missing_tools and missing_tools.issubset(READ_ONLY_TOOLS):
        return "Only the benchmark passes: a read-only reference call is missing, or has other arguments"
    if passed and "is not allowed" in feedback:
        return "Only the assertions pass: the agent also made a write that the reference lacks"
    if passed and failures and all("contains" in outcome["grader_id"] for outcome in failures):
        return "Only the assertions pass: the agent did not state an amount"
    return f"Only the {'assertions pass' if passed else 'benchmark passes'}: {feedback or 'unexplained'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, metavar="DIRECTORY")
    data_directory = parser.parse_args().directory
    trials_by_label = {label: grade_conversations(data_directory, build) for label, build in RULES.items()}
    strictest_trials = {get_trial_key(trial): trial for trial in list(trials_by_label.values())[-1]}
    rows = []
    for label, trials in trials_by_label.items():
        disagreements = [trial for trial in trials if len(set(get_verdicts(trial))) > 1]
        kinds = Counter(classify_disagreement(trial, strictest_trials[get_trial_key(trial)]) for trial in disagreements)
        explanation = ". ".join(f"{kind} ({count})" for kind, count in kinds.most_common())
        rows.append([label, f"{len(trials) - len(disagreements)} of {len(trials)}", explanation or "None"])
    print_table(["Assertions", "Agreement", "Disagreements"], rows)


if __name__ == "__main__":
    main()
