"""Graders that search the text of the output."""

import re

from tracelens.core.grader import Grader, GraderConfig
from tracelens.core.task import Task
from tracelens.core.transcript import Transcript
from tracelens.graders.base import (
    RuleGrader,
    RuleResult,
    Strings,
    compile_pattern,
    compute_pass_fraction,
    find_forbidden_texts,
    find_output_defect,
    list_earlier_outputs,
    reject_empty_strings,
    require_perfect_score,
    to_string_list,
)
from tracelens.graders.comparison import OutputText
from tracelens.support.errors import InputError

# A pattern that matches the empty string matches the start of every text, unless it has one of these assertions.
_RESTRICTIVE_ASSERTION = re.compile(r"\$|\\[BZz]|\(\?<?!")
_UNIVERSAL_PATTERNS = ("$", ".*$", "(?s)^.*$")


class ContainsGrader(RuleGrader):
    """The output must contain all of `required`, one of `any_of`, and none of `forbidden`."""

    def __init__(
        self,
        grader_id: str,
        *,
        required: Strings = (),
        forbidden: Strings | None = None,
        any_of: Strings | None = None,
        ignore_case: bool = False,
        config: GraderConfig | None = None,
    ) -> None:
        super().__init__(grader_id, config)
        self.required = to_string_list(required)
        self.forbidden = to_string_list(forbidden)
        # None if unset, which the grader's hash omits.
        self.any_of = None if any_of is None else to_string_list(any_of)
        self.ignore_case = ignore_case or None
        if self.any_of == []:
            raise InputError(f"`any_of` of the grader {grader_id!r} is empty. Add a text, or remove it.")
        if not (self.required or self.forbidden or self.any_of):
            raise InputError(
                f"The grader {grader_id!r} would pass everything. Set `required`, `any_of` or `forbidden`."
            )
        reject_empty_strings(self.required, "required", grader_id)
        reject_empty_strings(self.forbidden, "forbidden", grader_id)
        reject_empty_strings(self.any_of or (), "any_of", grader_id)

    def examine(self, transcript: Transcript, task: Task) -> RuleResult:
        required_count = len(self.required) + bool(self.any_of)
        if not required_count and (defect := find_output_defect(transcript, task)):
            return RuleResult({"required_found": 0, "forbidden_found": 0}, [defect])
        text = OutputText(transcript.final_output, bool(self.ignore_case))
        missing = [f"{substring!r} is missing" for substring in self.required if not text.contains(substring)]
        if self.any_of and not any(map(text.contains, self.any_of)):
            missing.append(f"none of {self.any_of} is present")
        forbidden = find_forbidden_texts(transcript, self.forbidden, bool(self.ignore_case))
        metrics = {
            "required_found": compute_pass_fraction(required_count, len(missing)),
            "forbidden_found": len(forbidden),
        }
        return RuleResult(metrics, missing + forbidden)

    def determine_pass(self, metrics: dict[str, float], task: Task) -> tuple[bool, float]:
        return require_perfect_score(0.0 if metrics["forbidden_found"] else metrics["required_found"])


class StartsWithGrader(RuleGrader):
    """The output must start with `prefix`, or with one item if that is a list."""

    def __init__(
        self, grader_id: str, *, prefix: Strings, ignore_case: bool = False, config: GraderConfig | None = None
    ) -> None:
        super().__init__(grader_id, config)
        self.prefixes = to_string_list(prefix)
        self.ignore_case = ignore_case
        if not self.prefixes:
            raise InputError(f"`prefix` of the grader {grader_id!r} is empty. Add a text.")
        reject_empty_strings(self.prefixes, "prefix", grader_id)

    def examine(self, transcript: Transcript, task: Task) -> RuleResult:
        text = OutputText(transcript.final_output, self.ignore_case)
        if any(map(text.starts_with, self.prefixes)):
            return RuleResult({"prefix_found": 1})
        violation = f"the output does not start with {' or '.join(map(repr, self.prefixes))}"
        return RuleResult({"prefix_found": 0}, [violation])

    def determine_pass(self, metrics: dict[str, float], task: Task) -> tuple[bool, float]:
        return require_perfect_score(metrics["prefix_found"])


class RegexMatchGrader(RuleGrader):
    def __init__(
        self, grader_id: str, *, patterns: Strings, ignore_case: bool = False, config: GraderConfig | None = None
    ) -> None:
        super().__init__(grader_id, config)
        self.patterns = [compile_pattern(pattern, ignore_case) for pattern in to_string_list(patterns)]
        if not self.patterns:
            raise InputError(f"The grader {grader_id!r} would pass everything. Add a pattern to `patterns`.")
        for regex in self.patterns:
            if _matches_every_text(regex):
                raise InputError(
                    f"The pattern {regex.pattern!r} of the grader {grader_id!r} matches every text. "
                    "Make it require a character, or anchor it with ^ and $."
                )
        # A pattern such as `^(?!.*sorry)` accepts both no text and arbitrary text. `^$` requires an empty output.
        self._prohibitions = [regex for regex in self.patterns if regex.search("") and regex.search("\ufffd")]

    def examine(self, transcript: Transcript, task: Task) -> RuleResult:
        if self._prohibitions == self.patterns and (defect := find_output_defect(transcript, task)):
            return RuleResult({"patterns_matched": 0}, [defect])
        text = OutputText(transcript.final_output)
        earlier_texts = [(number, OutputText(output)) for number, output in list_earlier_outputs(transcript)]
        violations = []
        for regex in self.patterns:
            if not text.matches(regex):
                violations.append(f"nothing matches {regex.pattern!r}")
            elif regex in self._prohibitions:
                numbers = [number for number, earlier_text in earlier_texts if not earlier_text.matches(regex)]
                violations += [f"nothing matches {regex.pattern!r} (turn {number})" for number in numbers[:1]]
        return RuleResult({"patterns_matched": compute_pass_fraction(len(self.patterns), len(violations))}, violations)

    def determine_pass(self, metrics: dict[str, float], task: Task) -> tuple[bool, float]:
        return require_perfect_score(metrics["patterns_matched"])


def is_text_search(grader: Grader) -> bool:
    """Return whether `grader` passes by finding a text, so that its negation is a prohibition."""
    if isinstance(grader, ContainsGrader):
        return not grader.forbidden
    if isinstance(grader, RegexMatchGrader):
        return not any(regex.search("") for regex in grader.patterns)
    return isinstance(grader, StartsWithGrader)


def _matches_every_text(regex: re.Pattern[str]) -> bool:
    if regex.pattern in _UNIVERSAL_PATTERNS:
        return True
    return bool(regex.search("")) and not _RESTRICTIVE_ASSERTION.search(regex.pattern)
