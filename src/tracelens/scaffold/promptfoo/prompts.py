"""Converts promptfoo's prompts to chat adapter prompts, and fills each task's input with what they need."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tracelens.scaffold.promptfoo.cases import Case
from tracelens.scaffold.promptfoo.nunjucks import (
    PLACEHOLDER,
    dump_json,
    has_only_placeholders,
    render_text,
    render_value,
)
from tracelens.scaffold.promptfoo.omissions import Omissions, UnsupportedError
from tracelens.scaffold.promptfoo.references import as_list, find_files, read_data_file, read_text_file, require_mapping
from tracelens.support.csv_reader import read_csv
from tracelens.support.json_reader import parse_strict_json
from tracelens.support.prompt_template import find_task_placeholders

type Messages = list[dict[str, Any]]

_DEFAULT_PROMPT = "{{prompt}}"
_PROMPT_SEPARATOR = re.compile(r"^---[ \t]*$", re.MULTILINE)
_PATH = re.compile(r"[a-z]+://\S.*|exec:.*|[^\s{}]+\.(?:txt|md|j2|jsonl?|ya?ml|csv|[cm]?[jt]s|py)(?::\w+)?")


@dataclass(frozen=True)
class SourcePrompt:
    label: str
    content: str | Messages


@dataclass(frozen=True)
class Prompt:
    label: str
    template: str | Messages | None
    """The chat adapter's `prompt`, or None if the tasks' inputs have the `messages`."""
    inputs: list[dict[str, Any]]
    """The fields that each case's task needs in its input."""
    rendered_prompts: list[str | Messages]
    is_prerendered: bool = False


def convert_prompts(entries: Any, cases: Sequence[Case], directory: Path, omissions: Omissions) -> list[Prompt]:
    if isinstance(entries, dict):
        entries = [{"id": reference, "label": label} for reference, label in entries.items()]
    prompts: list[Prompt] = []
    for index, entry in enumerate(as_list(entries or _DEFAULT_PROMPT)):
        location = f"prompts[{index}]"
        with omissions.catch(location, prefix="a prompt from "):
            for source in _read_entry(entry, directory, omissions, location):
                with omissions.catch(location, prefix="a prompt with "):
                    prompts.append(_convert_prompt(source, cases, prompts))
                    for name in _find_unset_variables(source, cases):
                        omissions.add(f"the variable {name}, which no test sets, so it is empty", location)
    return prompts


def _find_unset_variables(source: SourcePrompt, cases: Sequence[Case]) -> list[str]:
    """A template with logic may define its own variables, or test for absent ones, so it is not examined."""
    texts = filter(has_only_placeholders, _list_template_texts(source.content))
    names = {name for text in texts for name in PLACEHOLDER.findall(text)}
    return sorted(name for name in names if not any(name in case.variables for case in cases))


def _read_entry(entry: Any, directory: Path, omissions: Omissions, location: str) -> Iterator[SourcePrompt]:
    label = ""
    if isinstance(entry, list):
        entry = dump_json(entry)
    if not isinstance(entry, str):
        fields = require_mapping(entry, location)
        omissions.add_unknown_keys(fields, ("id", "raw", "label", "display"), location)
        label = str(fields.get("label") or fields.get("display") or "")
        entry = str(fields.get("raw") or fields.get("id") or "")
    if entry.startswith("exec:"):
        raise UnsupportedError("a program, which the import does not run")
    if not _PATH.fullmatch(entry):
        yield SourcePrompt(label, _parse_messages(entry) or entry)
        return
    for path in find_files(entry, directory):
        for file_label, text in _read_prompt_file(path):
            yield SourcePrompt(label or file_label, _parse_messages(text) or text)


def _read_prompt_file(path: Path) -> list[tuple[str, str]]:
    """Return the label and the text of each prompt in the file."""
    match path.suffix.lower():
        case ".txt":
            texts = _PROMPT_SEPARATOR.split(read_text_file(path))
        case ".jsonl":
            texts = read_text_file(path).split("\n")
        case ".yaml" | ".yml":
            texts = [dump_json(read_data_file(path))]
        case ".csv":
            return [(cells.get("label", ""), cells["prompt"]) for _, cells in read_csv(path, "prompt").rows]
        case _:
            texts = [read_text_file(path)]
    return [(path.stem, text.strip()) for text in texts if text.strip()]


def _parse_messages(text: str) -> Messages | None:
    """Return the chat messages that `text` has as JSON, or None if it is other text."""
    try:
        value = parse_strict_json(text) if text.lstrip().startswith("[") else None
    except ValueError:
        return None
    return value if value and all(isinstance(item, dict) and "role" in item for item in value) else None


def _convert_prompt(source: SourcePrompt, cases: Sequence[Case], previous_prompts: list[Prompt]) -> Prompt:
    """Retain the prompt as a template if possible, so that a later edit of it is tested against the same tasks."""
    number = len(previous_prompts) + 1
    label = source.label or f"prompt-{number}"
    texts = _list_template_texts(source.content)
    rendered_prompts = [_render_prompt(source.content, case) for case in cases]
    is_text = all(isinstance(rendered, str) for rendered in rendered_prompts)
    has_affix = any(case.options.get("prefix") or case.options.get("suffix") for case in cases)
    names = [name for text in texts for name in PLACEHOLDER.findall(text)]
    is_template = bool(texts) and all(map(_is_chat_adapter_template, texts)) and not has_affix
    if is_template and is_text == isinstance(source.content, str):
        inputs = [{name: _get_variable(case, name) for name in names} for case in cases]
        return Prompt(label, source.content, inputs, rendered_prompts)
    if is_text:
        name = "rendered_prompt" if number == 1 else f"rendered_prompt_{number}"
        inputs = [{name: text} for text in rendered_prompts]
        return Prompt(label, f"{{{{{name}}}}}", inputs, rendered_prompts, is_prerendered=True)
    if any(prompt.template is None for prompt in previous_prompts):
        raise UnsupportedError("template logic that builds messages. An eval set has one such prompt")
    inputs = [
        {"messages": [{"role": "user", "content": rendered}] if isinstance(rendered, str) else rendered}
        for rendered in rendered_prompts
    ]
    return Prompt(label, None, inputs, rendered_prompts, is_prerendered=True)


def _is_chat_adapter_template(text: str) -> bool:
    """Return whether the chat adapter, which also fills `{name}`, renders `text` as promptfoo does."""
    return has_only_placeholders(text) and not find_task_placeholders(PLACEHOLDER.sub("", text))


def _list_template_texts(content: str | Messages) -> list[str]:
    """Return the texts of `content`, or none if a message has more than a role and a text."""
    if isinstance(content, str):
        return [content]
    are_plain = all(
        message.keys() == {"role", "content"} and isinstance(message["content"], str) for message in content
    )
    return [message["content"] for message in content] if are_plain else []


def _render_prompt(content: str | Messages, case: Case) -> str | Messages:
    prefix = str(case.options.get("prefix") or "")
    suffix = str(case.options.get("suffix") or "")
    if not isinstance(content, str):
        if prefix or suffix:
            raise UnsupportedError("chat messages and a test's prefix or suffix")
        messages: Messages = render_value(content, case.variables)
        return messages
    text = render_text(prefix + content + suffix, case.variables)
    return _parse_messages(text) or text


def _get_variable(case: Case, name: str) -> Any:
    value = case.variables.get(name)
    return "" if value is None else value
