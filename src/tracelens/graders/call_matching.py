"""Matches an agent's tool calls with expected calls, and formats their difference."""

from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import groupby

from tracelens.core.transcript import ToolCall
from tracelens.graders.expected_calls import CallPattern, ExpectedCall, format_call
from tracelens.support.formatting import escape_control_characters, format_count, truncate_text

_MAX_LINE_LENGTH = 300
_MAX_DIFF_LINES = 60
_MAX_UNCHANGED_RUN = 6
# Above this product of the two lengths, the alignment is greedy. That changes the diff, and never the result.
_MAX_ALIGNMENT_CELLS = 250_000


@dataclass(slots=True)
class CallMatching:
    missing: list[ExpectedCall]
    """The expectations without a count that got no call."""
    count_violations: list[str]
    extra_indexes: list[int]
    """The indexes of the calls that no expectation accounts for."""


def match_calls(calls: Sequence[ToolCall], expected_calls: Sequence[ExpectedCall]) -> CallMatching:
    """Match in any order. If any assignment gives each expectation its own call, this finds one."""
    counted_indexes: set[int] = set()
    count_violations = []
    for expected in expected_calls:
        if expected.is_counted:
            indexes = [index for index, call in enumerate(calls) if expected.matches(call)]
            counted_indexes.update(indexes)
            count_violations += _check_count(expected, len(indexes))
    uncounted = [expected for expected in expected_calls if not expected.is_counted]
    # Calls that a count already accounts for go last, which minimizes the extra calls.
    call_order = sorted(range(len(calls)), key=counted_indexes.__contains__)
    call_by_pattern = _find_maximum_matching(calls, uncounted, call_order)
    accounted_indexes = counted_indexes.union(call_by_pattern.values())
    return CallMatching(
        missing=[expected for index, expected in enumerate(uncounted) if index not in call_by_pattern],
        count_violations=count_violations,
        extra_indexes=[index for index in range(len(calls)) if index not in accounted_indexes],
    )


def is_subsequence(calls: Sequence[ToolCall], expected_calls: Sequence[ExpectedCall]) -> bool:
    patterns = _expand_counts(expected_calls)
    return len(_align_greedily(calls, patterns)) == len(patterns)


def format_call_diff(
    calls: Sequence[ToolCall], expected_calls: Sequence[ExpectedCall], rejected_indexes: Collection[int], ordered: bool
) -> str:
    """Return the calls in order, with `-` before each missing one, and `+` before each in `rejected_indexes`."""
    patterns = _expand_counts(expected_calls)
    if ordered:
        call_by_pattern = _align_in_order(calls, patterns)
    else:
        call_by_pattern = _find_maximum_matching(calls, patterns, range(len(calls)))
    matched_indexes = set(call_by_pattern.values())
    unmatched_by_name: dict[str, deque[int]] = defaultdict(deque)
    for index, call in enumerate(calls):
        if index not in matched_indexes:
            unmatched_by_name[call.tool_name].append(index)

    # A missing call is listed above the unmatched call of the same tool, or else after the last match.
    missing_by_index: dict[int, list[CallPattern]] = defaultdict(list)
    notes_by_index = dict.fromkeys(rejected_indexes, "")
    next_index = 0
    for pattern_index, pattern in enumerate(patterns):
        if pattern_index in call_by_pattern:
            next_index = call_by_pattern[pattern_index] + 1
            continue
        index = next_index
        if unmatched_by_name[pattern.name]:
            call_index = unmatched_by_name[pattern.name].popleft()
            names = pattern.find_differing_arguments(calls[call_index])
            notes_by_index[call_index] = f"  [differs in {', '.join(names)}]" if names else "  [out of order]"
            if names:
                index = call_index
                next_index = call_index + 1
        missing_by_index[index].append(pattern)

    lines = []
    for index in range(len(calls) + 1):
        lines += [f"- {_format_line(str(pattern))}" for pattern in missing_by_index.get(index, ())]
        if index < len(calls):
            marker = "+" if index in notes_by_index else " "
            note = _format_line(notes_by_index.get(index, ""))
            lines.append(f"{marker} {_format_line(format_call(calls[index]))}{note}")
    return "\n".join(_shorten_diff(lines))


def _check_count(expected: ExpectedCall, actual_count: int) -> list[str]:
    min_count = expected.required_count
    max_count = expected.allowed_count
    if actual_count < min_count:
        qualifier = "" if min_count == max_count else "at least "
        return [f"expected {qualifier}{format_count(min_count, 'call')} of {expected}, got {actual_count}"]
    if max_count is not None and actual_count > max_count:
        qualifier = "" if min_count == max_count else "at most "
        return [f"expected {qualifier}{format_count(max_count, 'call')} of {expected}, got {actual_count}"]
    return []


def _expand_counts(expected_calls: Sequence[ExpectedCall]) -> list[ExpectedCall]:
    return [expected for expected in expected_calls for _ in range(expected.required_count)]


def _find_maximum_matching(
    calls: Sequence[ToolCall], patterns: Sequence[CallPattern], call_order: Sequence[int]
) -> dict[int, int]:
    """Return a maximum bipartite matching, as call index by pattern index. Earlier calls in `call_order` win."""
    pattern_indexes_by_name = defaultdict(list)
    for index, pattern in enumerate(patterns):
        pattern_indexes_by_name[pattern.name].append(index)
    adjacency: dict[int, list[int]] = {}
    call_by_pattern: dict[int, int] = {}
    visited_patterns: set[int] = set()
    for call_index in call_order:
        if len(call_by_pattern) == len(patterns):
            break
        call = calls[call_index]
        candidates = pattern_indexes_by_name.get(call.tool_name, ())
        adjacency[call_index] = [index for index in candidates if patterns[index].matches(call)]
        # The patterns that a failed search visited lead to no free pattern until the matching changes.
        if _augment_matching(call_index, adjacency, call_by_pattern, visited_patterns):
            visited_patterns.clear()
    return call_by_pattern


def _augment_matching(
    call_index: int, adjacency: dict[int, list[int]], call_by_pattern: dict[int, int], visited_patterns: set[int]
) -> bool:
    """Search breadth-first for an augmenting path from `call_index`, apply it, and return whether there was one."""
    queue: deque[tuple[int, list[tuple[int, int]]]] = deque([(call_index, [])])
    while queue:
        current_call, path = queue.popleft()
        for pattern_index in adjacency[current_call]:
            if pattern_index in visited_patterns:
                continue
            visited_patterns.add(pattern_index)
            extended_path = [*path, (pattern_index, current_call)]
            if pattern_index not in call_by_pattern:
                call_by_pattern.update(extended_path)
                return True
            queue.append((call_by_pattern[pattern_index], extended_path))
    return False


def _align_greedily(calls: Sequence[ToolCall], patterns: Sequence[CallPattern]) -> dict[int, int]:
    """Give each pattern the first matching call after the previous one's, and stop at a pattern that has none."""
    call_by_pattern: dict[int, int] = {}
    for call_index, call in enumerate(calls):
        pattern_index = len(call_by_pattern)
        if pattern_index < len(patterns) and patterns[pattern_index].matches(call):
            call_by_pattern[pattern_index] = call_index
    return call_by_pattern


def _align_in_order(calls: Sequence[ToolCall], patterns: Sequence[CallPattern]) -> dict[int, int]:
    """Return a longest common subsequence, as call index by pattern index."""
    if len(calls) * len(patterns) > _MAX_ALIGNMENT_CELLS:
        return _align_greedily(calls, patterns)
    lengths = [[0] * (len(calls) + 1) for _ in range(len(patterns) + 1)]
    for row in reversed(range(len(patterns))):
        for column in reversed(range(len(calls))):
            if patterns[row].matches(calls[column]):
                lengths[row][column] = lengths[row + 1][column + 1] + 1
            else:
                lengths[row][column] = max(lengths[row + 1][column], lengths[row][column + 1])
    call_by_pattern = {}
    row = column = 0
    while row < len(patterns) and column < len(calls):
        if patterns[row].matches(calls[column]):
            call_by_pattern[row] = column
            row += 1
            column += 1
        elif lengths[row + 1][column] > lengths[row][column + 1]:
            row += 1
        else:
            column += 1
    return call_by_pattern


def _format_line(text: str) -> str:
    return truncate_text(escape_control_characters(text), _MAX_LINE_LENGTH)


def _shorten_diff(lines: list[str]) -> list[str]:
    shortened = []
    for is_unchanged, group in groupby(lines, key=lambda line: line.startswith(" ")):
        run = list(group)
        if is_unchanged and len(run) > _MAX_UNCHANGED_RUN:
            run = [*run[:2], f"  ... {format_count(len(run) - 4, 'call')}", *run[-2:]]
        shortened += run
    if len(shortened) > _MAX_DIFF_LINES:
        return [*shortened[:_MAX_DIFF_LINES], f"  ... {format_count(len(shortened) - _MAX_DIFF_LINES, 'more line')}"]
    return shortened
