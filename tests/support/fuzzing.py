"""Replaces parts of valid JSON values with boundary values and values of other types."""

REPLACEMENT_VALUES = [
    *(None, True, -1, 2**31, 2**64, 1e308),
    *("", "\0", "\ud800", "9" * 30, "x" * 3000),
    *([], [None], {}, {"a": [{}]}),
]


def mutate_json(value, rng, probability):
    """Return a copy of `value` in which each node is replaced with probability `probability`."""
    if rng.random() < probability:
        return rng.choice(REPLACEMENT_VALUES)
    if isinstance(value, dict):
        return {name: mutate_json(member, rng, probability) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return [mutate_json(item, rng, probability) for item in value]
    return value
