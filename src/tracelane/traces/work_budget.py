"""A limit on the work of masking, counted in steps and not in time, so that a text always has the same result."""


class WorkLimitError(Exception):
    """A `WorkBudget` is exhausted."""


class WorkBudget:
    """Up to `max_steps` steps, which also count against `parent`. A step takes about 10 µs."""

    __slots__ = ("_parent", "_remaining_steps")

    def __init__(self, max_steps: int, parent: WorkBudget | None = None) -> None:
        self._remaining_steps = max_steps
        self._parent = parent

    def consume_steps(self, step_count: int = 1) -> None:
        """Count `step_count` steps before they are done. Raise `WorkLimitError` if fewer remain."""
        if step_count > self._remaining_steps:
            raise WorkLimitError
        if self._parent:
            self._parent.consume_steps(step_count)
        self._remaining_steps -= step_count
