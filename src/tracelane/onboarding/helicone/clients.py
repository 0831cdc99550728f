"""Rewrites the construction of model clients that have a Helicone URL or use one of Helicone's wrapper classes."""

import re

from tracelane.onboarding.helicone.source_file import SourceFile
from tracelane.onboarding.helicone.syntax import ImportStatement, KeyValueGroup, KeyValuePair
from tracelane.onboarding.helicone.urls import is_helicone_url
from tracelens.support.formatting import format_list

# Option names, in the form that `normalize_name` returns.
BASE_URL_OPTIONS = ("baseurl", "basepath", "apibase", "openaiapibase", "anthropicapiurl")
_API_KEY_OPTIONS = ("apikey", "openaiapikey", "anthropicapikey")

CLIENT_CONSTRUCTOR_PATTERN = re.compile(r"(\w+\.)?(Async|Chat|create)?(?P<provider>OpenAI|Anthropic)")
_HELICONE_MODULE_PATTERN = re.compile(r"helicone(_async|_helpers|_prompts)?(\..*)?|@helicone/.*")
_HELICONE_ATTRIBUTE_PATTERN = re.compile(rb"\.helicone\b(?!\.ai)")
_WRAPPER_MODULES = ("helicone", "@helicone/helicone", "@helicone/helicone-js")


def rewrite_client_options(file: SourceFile, options: KeyValueGroup) -> None:
    """If `options` has a constant Helicone base URL, make it pass the gateway's API key instead of the provider's."""
    buffer = file.buffer
    url_option = options.find_pair(*BASE_URL_OPTIONS)
    if not url_option:
        return
    url = file.resolve_string(url_option.value)
    if url is None:
        return
    if not is_helicone_url(url):
        if "helicone-auth" in buffer.get_text(options.span).lower() and not url.startswith(file.target.endpoint):
            buffer.skip(url_option.value.start, "this base URL is not a Helicone URL, so it was not changed")
    elif key_option := options.find_pair(*_API_KEY_OPTIONS):
        _replace_api_key(file, key_option)
    elif options.is_complete and options.callee and is_client_constructor(buffer.get_text(options.callee)):
        key_expression = file.generate_api_key_read(options.insertion_offset)
        _add_options(file, options, {file.language.api_key_option: key_expression})


def is_client_constructor(callee: str) -> bool:
    return bool(CLIENT_CONSTRUCTOR_PATTERN.fullmatch(callee))


def rewrite_import(file: SourceFile, statement: ImportStatement) -> None:
    """Replace imported Helicone wrapper classes with OpenAI's. Skip `file` if it imports anything else of Helicone."""
    if not _HELICONE_MODULE_PATTERN.fullmatch(statement.module):
        return
    buffer = file.buffer
    if not _imports_only_wrapper_classes(file, statement):
        buffer.skip(statement.span.start, f"the gateway has no equivalent of what it imports from {statement.module}")
        return
    if attribute_access := _HELICONE_ATTRIBUTE_PATTERN.search(buffer.source):
        buffer.skip(attribute_access.start(), "the OpenAI client has no `helicone` attribute")
    existing_names = {buffer.get_text(identifier) for identifier in file.syntax.identifiers}
    new_imports: dict[str, str] = {}
    for old_name, wrapper_class in statement.names.items():
        openai_class = file.language.wrapper_classes[wrapper_class]
        is_aliased = old_name != wrapper_class
        has_name_collision = openai_class in existing_names or openai_class in new_imports
        new_name = old_name if is_aliased or has_name_collision else openai_class
        new_imports[new_name] = openai_class
        _rewrite_wrapper_references(file, statement, old_name, new_name)
    buffer.replace(statement.span, file.language.format_import(statement, new_imports))
    buffer.add_note(statement.span.start, "make sure that `openai` is one of the project's dependencies")


def _imports_only_wrapper_classes(file: SourceFile, statement: ImportStatement) -> bool:
    if statement.module not in _WRAPPER_MODULES or not statement.names:
        return False
    return all(name in file.language.wrapper_classes for name in statement.names.values())


def _rewrite_wrapper_references(file: SourceFile, statement: ImportStatement, old_name: str, new_name: str) -> None:
    for identifier in file.syntax.identifiers:
        if file.buffer.get_text(identifier) != old_name or identifier in statement.span:
            continue
        file.buffer.replace(identifier, new_name)
        option_groups = file.groups_by_callee.get(identifier)
        if option_groups and option_groups[0].is_complete:
            _rewrite_wrapper_options(file, option_groups[0])
            file.wrapper_calls += [call.span for call in file.syntax.calls if call.callee == identifier]
        elif not any(identifier in annotation for annotation in file.syntax.annotations):
            file.buffer.skip(
                identifier.start,
                f"the options of {old_name} are not all explicit in this call, so they cannot be rewritten",
            )


def _rewrite_wrapper_options(file: SourceFile, options: KeyValueGroup) -> None:
    """Remove Helicone's options from a wrapper class call, and set the gateway's URL and API key."""
    for option in options.pairs:
        if option.name.lower().startswith("helicone"):
            _remove_helicone_option(file, options, option)
    new_options = {}
    url_option = options.find_pair(*BASE_URL_OPTIONS)
    if not url_option:
        new_options[file.language.base_url_option] = f'"{file.target.endpoint}/v1"'
    elif not is_helicone_url(file.resolve_string(url_option.value) or ""):
        file.buffer.skip(url_option.value.start, "this client has a custom base URL. Add it to tracelane.yaml")
    if key_option := options.find_pair(*_API_KEY_OPTIONS):
        _replace_api_key(file, key_option)
    else:
        new_options[file.language.api_key_option] = file.generate_api_key_read(options.insertion_offset)
    _add_options(file, options, new_options)


def _remove_helicone_option(file: SourceFile, options: KeyValueGroup, option: KeyValuePair) -> None:
    file.register_secrets(option.value)
    file.buffer.remove_item(option.span)
    nested_pairs = []
    for group in file.syntax.groups:
        if group.span == option.value:
            nested_pairs += group.pairs
    unsupported_names = [pair.name for pair in nested_pairs or [option] if not pair.name.lower().endswith("key")]
    if unsupported_names:
        file.buffer.add_note(
            options.span.start, f"removed {format_list(unsupported_names)}, for which the gateway has no equivalent"
        )


def _replace_api_key(file: SourceFile, option: KeyValuePair) -> None:
    file.sends_api_key = True
    file.register_secrets(option.value)
    if file.find_api_key_expression(option.value):
        return
    replacement = file.generate_api_key_read(option.value.start)
    if option.is_shorthand:
        replacement = file.language.format_option(option.name, replacement)
    file.buffer.replace(option.value, replacement)


def _add_options(file: SourceFile, options: KeyValueGroup, new_options: dict[str, str]) -> None:
    items = [file.language.format_option(name, value) for name, value in new_options.items()]
    if options.pairs:
        for item in items:
            file.buffer.insert_item(options.insertion_offset, item)
    elif options.has_delimiters:
        file.buffer.insert(options.insertion_offset, ", ".join(items))
    else:
        file.buffer.insert(options.insertion_offset, f"{{ {', '.join(items)} }}")
