"""Creates the validator of a JSON Schema, and rejects a schema that would check less than it appears to."""

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

from tracelens.support.errors import InputError, suggest_closest

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

_OBJECT_KEYWORDS = ("properties", "required")
_TYPE_KEYWORDS = ("type", "enum", "const", "anyOf", "oneOf", "$ref")
# With an empty value or `true`, each of these accepts every instance.
_NEUTRAL_WHEN_EMPTY = ("properties", "patternProperties", "additionalProperties", "required", "items")
# Valid keywords that are similar to others, but have no validator function of their own.
_AUXILIARY_KEYWORDS = ("minContains", "maxContains", "dependencies", "additionalItems", "propertyOrdering")


def create_schema_validator(schema: dict[str, Any], grader_id: str) -> Validator:
    """Raise `InputError` if `schema` is invalid, constrains nothing, or has a misspelled keyword."""
    import jsonschema
    import referencing

    validator_class = jsonschema.validators.validator_for(schema)
    try:
        validator_class.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise InputError(f"The schema of {grader_id!r} is invalid at {error.json_path}: {error.message}") from error
    keywords = validator_class.VALIDATORS.keys()
    _reject_misspelled_keywords(schema, keywords, grader_id)
    if not any(_is_constraint(keyword, value) for keyword, value in schema.items() if keyword in keywords):
        raise InputError(
            f"The schema of {grader_id!r} would pass everything. Add a keyword such as `type` or `required`."
        )
    # With an empty registry, the URL of a $ref is never fetched.
    return validator_class(schema, registry=referencing.Registry())


def describes_object(schema: dict[str, Any]) -> bool:
    """Return whether `schema` has properties but no type. By the standard, every text would then be valid."""
    has_type = any(keyword in schema for keyword in _TYPE_KEYWORDS)
    return not has_type and any(keyword in schema for keyword in _OBJECT_KEYWORDS)


def _is_constraint(keyword: str, value: Any) -> bool:
    if keyword == "format":  # an annotation, by the standard
        return False
    return not (keyword in _NEUTRAL_WHEN_EMPTY and value in ({}, [], True))


def _reject_misspelled_keywords(schema: dict[str, Any], keywords: Collection[str], grader_id: str) -> None:
    for subschema in _iter_subschemas(schema):
        for key in map(str, subschema):
            if key in keywords or key in _AUXILIARY_KEYWORDS or key.startswith(("$", "x-")):
                continue
            if hint := suggest_closest(key, keywords, cutoff=0.85):
                raise InputError(f"The schema of {grader_id!r} has the unknown keyword {key!r}.{hint}")


def _iter_subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    from referencing.jsonschema import DRAFT202012

    if isinstance(schema, dict):
        yield schema
        for subschema in DRAFT202012.subresources_of(schema):
            yield from _iter_subschemas(subschema)
