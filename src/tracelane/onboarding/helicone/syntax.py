"""The language-independent index of a source file's syntax, which the Python and JavaScript parsers both produce."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple


class SourceParseError(Exception):
    def __init__(self, reason: str, line_number: int = 1) -> None:
        super().__init__(reason)
        self.line_number = line_number


@dataclass(frozen=True)
class SourceSpan:
    """A half-open range of byte offsets. `inner in outer` tests containment."""

    start: int
    end: int

    def __contains__(self, other: SourceSpan) -> bool:
        return self.start <= other.start and other.end <= self.end

    @property
    def size(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class StringLiteral:
    """The content of a string without its quotes, or one constant fragment of a template string."""

    span: SourceSpan
    has_suffix: bool = False
    """Whether concatenation or interpolation appends more text to it."""


@dataclass(frozen=True)
class KeyValuePair:
    """A keyword argument, a dictionary item, an object property, or a header set by subscript or method call."""

    name: str
    key: SourceSpan
    value: SourceSpan
    span: SourceSpan

    @property
    def is_shorthand(self) -> bool:
        """Whether one identifier is both key and value, as in `{ apiKey }`."""
        return self.key == self.value


@dataclass(frozen=True)
class KeyValueGroup:
    """The pairs of one argument list, dictionary or object, or a single header assignment."""

    pairs: list[KeyValuePair]
    span: SourceSpan
    callee: SourceSpan | None = None
    """The function or constructor that receives the pairs as options."""
    is_complete: bool = True
    """Whether `pairs` lists every element: there is no spread, computed key or positional argument."""
    insertion_offset: int = 0
    """The offset at which a new first pair is inserted."""
    has_delimiters: bool = True
    """False for a JavaScript constructor call without an options object, where new pairs need braces."""

    def find_pair(self, *names: str) -> KeyValuePair | None:
        """Return the first pair whose normalized name is in `names`."""
        return next((pair for pair in self.pairs if normalize_name(pair.name) in names), None)


@dataclass(frozen=True)
class EnvAccess:
    """A read or write of an environment variable."""

    name: SourceSpan
    expression: SourceSpan | None
    """None for a membership test or a destructuring pattern."""
    is_shorthand: bool = False
    """Whether `name` also declares a local variable, as in `const { NAME } = process.env`."""
    is_write: bool = False
    default: SourceSpan | None = None

    @property
    def span(self) -> SourceSpan:
        return self.expression or self.name


@dataclass(frozen=True)
class CallExpression:
    span: SourceSpan
    callee: SourceSpan
    arguments: list[SourceSpan]
    """The values of both positional and keyword arguments."""


@dataclass(frozen=True)
class FunctionDefinition:
    span: SourceSpan
    name: SourceSpan | None


@dataclass(frozen=True)
class ImportStatement:
    span: SourceSpan
    module: str
    names: dict[str, str]
    """Maps each local name to its name in `module`. Empty if the module itself is imported without an alias."""
    is_require: bool = False


class Assignment(NamedTuple):
    target: SourceSpan
    value: SourceSpan | None
    """None for a parameter, a loop variable or a declaration without an initializer."""


@dataclass
class SyntaxIndex:
    string_literals: list[StringLiteral] = field(default_factory=list)
    comments: list[SourceSpan] = field(default_factory=list)
    groups: list[KeyValueGroup] = field(default_factory=list)
    env_accesses: list[EnvAccess] = field(default_factory=list)
    imports: list[ImportStatement] = field(default_factory=list)
    assignments: list[Assignment] = field(default_factory=list)
    or_operands: dict[SourceSpan, tuple[SourceSpan, SourceSpan]] = field(default_factory=dict)
    """Maps each `or`, `||` or `??` expression to its left and right operands."""
    prefixes: dict[SourceSpan, list[SourceSpan]] = field(default_factory=dict)
    """Maps an expression to what its value may start with: a conditional's branches, or a concatenation's head."""
    calls: list[CallExpression] = field(default_factory=list)
    functions: list[FunctionDefinition] = field(default_factory=list)
    blocks: list[SourceSpan] = field(default_factory=list)
    identifiers: list[SourceSpan] = field(default_factory=list)
    annotations: list[SourceSpan] = field(default_factory=list)
    import_offset: int = 0
    """The offset at which a new import is inserted."""

    def iter_pairs(self) -> Iterator[KeyValuePair]:
        for group in self.groups:
            yield from group.pairs


def normalize_name(name: str) -> str:
    """Return `name` in lower case without underscores, so that `base_url` and `baseURL` are equal."""
    return name.lower().replace("_", "")
