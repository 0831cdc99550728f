"""The settings of `tracelane.yaml` that decide which text a span stores."""

from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from tracelens.core.record import Record
from tracelens.support.errors import suggest_closest

PersonalDataKind = Literal["email", "card", "phone", "ssn", "ip"]

# Masking one of these words would make the stored spans unreadable.
_FIELD_NAMES = """
    role parts type content text name id arguments response attributes body events links resource scope
    index time_ns time_us trace_id span_id
"""


def compile_pattern(pattern: str, has_groups: bool = True) -> Any:
    """Compile `pattern` for UTF-8 bytes with RE2, which never backtracks. Raise `ValueError` if it is invalid."""
    import re2

    options = re2.Options()
    options.log_errors = False
    options.never_capture = not has_groups
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace")
        raise ValueError(
            f"is not a valid RE2 regular expression: {reason}. RE2 has no lookarounds and no backreferences."
        ) from None


def _validate_pattern(pattern: str) -> str:
    if "\b" in pattern:
        raise ValueError(r"contains a backspace, which is what \b means in double quotes in YAML. Use single quotes.")
    regex = compile_pattern(pattern)
    if regex.search(b""):
        raise ValueError("matches the empty string. Make it require at least one character, as with + in place of *.")
    for field_name in _FIELD_NAMES.split():
        if regex.search(field_name.encode()):
            raise ValueError(f"matches {field_name!r}, which is a field name in every span. Make it more specific.")
    return pattern


class RedactionPattern(Record):
    """An operator's regular expression. Each match is stored as `[name]`."""

    pattern: Annotated[str, AfterValidator(_validate_pattern)]
    name: str = Field(default="redacted", pattern=r"^\w[\w -]{0,39}$")


def _parse_redaction_rule(value: Any) -> Any:
    # Validating the union directly would report one error for each of its members.
    if isinstance(value, dict | RedactionPattern):
        return RedactionPattern.model_validate(value)
    kinds = get_args(PersonalDataKind)
    if value not in kinds:
        hint = suggest_closest(str(value), kinds)
        raise ValueError(f"unknown kind {value!r}.{hint} Use {', '.join(kinds)}, or {{pattern: 'REGEX'}}.")
    return value


RedactionRule = Annotated[PersonalDataKind | RedactionPattern, BeforeValidator(_parse_redaction_rule)]


class ContentConfig(Record):
    trace_content: bool = True
    trace_attributes: list[str] = Field(default_factory=list)
    """The attributes that are stored without `trace_content`, in addition to the built-in ones. `*` is a wildcard."""
    redact: list[RedactionRule] = Field(default_factory=list)

    @field_validator("trace_attributes", "redact", mode="before")
    @classmethod
    def _convert_to_list(cls, value: Any) -> Any:
        """Accept one item without a list, a comma-separated string, or null, which is a list with no lines left."""
        if isinstance(value, str):
            return [item.strip() for item in value.split(",")]
        if isinstance(value, dict):
            return [value]
        return [] if value is None else value
