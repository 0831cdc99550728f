"""Builds the files of a project from a promptfoo config."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from tracelens.pipeline.matrix_settings import MAX_VARIANTS
from tracelens.scaffold.promptfoo.agent_providers import AgentProvider, convert_agent_provider
from tracelens.scaffold.promptfoo.assertions import AssertionConverter, Description
from tracelens.scaffold.promptfoo.cases import Case, CaseReader
from tracelens.scaffold.promptfoo.nunjucks import dump_json, format_variable
from tracelens.scaffold.promptfoo.omissions import Omissions, UnsupportedError
from tracelens.scaffold.promptfoo.prompts import Prompt, convert_prompts
from tracelens.scaffold.promptfoo.providers import Provider, convert_provider, convert_providers, find_agent_provider
from tracelens.scaffold.promptfoo.references import as_list, read_data_file, require_mapping
from tracelens.support.errors import InputError
from tracelens.support.formatting import create_unique_slug, format_count, truncate_text
from tracelens.support.yaml_writer import format_yaml

CONFIG_PATH = "tracelens.yaml"
_TASKS_PATH = "eval/tasks.yaml"
_UNCHECKED_TASKS_PATH = "eval/tasks_without_assertions.yaml"
_CONVERTED_KEYS = ("prompts", "providers", "targets", "tests", "scenarios", "defaultTest", "evaluateOptions")
# These change no result.
_IGNORED_KEYS = (
    *("description", "$schema", "assertionTemplates", "outputPath", "sharing"),
    *("writeLatestResults", "tags", "metadata"),
)
_EVALUATE_OPTIONS = {"repeat": "num_runs", "maxConcurrency": "max_concurrency"}
_DEFAULT_JUDGE_SETTINGS = {"model": "gpt-4.1"}
_OUTPUTS = {
    "results": "eval/results/results.json",
    "report": "eval/results/report.md",
    "html_report": "eval/results/report.html",
    "trials": "eval/results/trials.json",
}
_BASELINE_COMMENT = """\
  # To block regressions, uncomment the baseline line, and save baselines:
  #   tracelens run --config tracelens.yaml --no-baseline-check --num-runs 10
  #   tracelens baseline save --config tracelens.yaml
  # baseline: {enabled: true, file: eval/baselines.json}
"""


@dataclass(frozen=True)
class ImportedProject:
    files: dict[str, str]
    """The text of each file, by its path in the project."""
    task_count: int
    variant_count: int
    omissions: list[str]
    notes: list[str]


def convert_config(path: Path, output_directory: Path) -> ImportedProject:
    try:
        return _ProjectBuilder(require_mapping(read_data_file(path), str(path)), path, output_directory).build()
    except UnsupportedError as error:
        raise InputError(f"Cannot import {path}, because of {error}.") from error


class _ProjectBuilder:
    def __init__(self, config: dict[str, Any], path: Path, output_directory: Path) -> None:
        if not config.keys() & _CONVERTED_KEYS:
            raise InputError(f"{path} has no prompts, providers or tests, so it is not a promptfoo config.")
        self._config = config
        self._path = path
        self._output_directory = output_directory
        self._omissions = Omissions()
        self._notes: list[str] = []

    def build(self) -> ImportedProject:
        config = self._config
        directory = self._path.parent
        self._omissions.add_unknown_keys(config, _CONVERTED_KEYS + _IGNORED_KEYS, self._path.name)
        reader = CaseReader(config, directory, self._omissions)
        cases = reader.read_cases()
        if not cases:
            raise InputError("\n".join([f"No test of {self._path} can be converted.", *self._omissions.format_lines()]))
        prompts = convert_prompts(config.get("prompts"), cases, directory, self._omissions)
        provider_entries = as_list(config.get("providers") or config.get("targets"))
        providers: list[Provider] = []
        agent = None
        if agent_fields := find_agent_provider(provider_entries, directory):
            with self._omissions.catch("providers[0]", prefix="a provider: "):
                agent, prompts = self._convert_agent(agent_fields, prompts, cases)
            if len(provider_entries) > 1:
                self._omissions.add("the providers after the first, whose input has another form", "providers")
        else:
            providers = convert_providers(provider_entries, directory, self._omissions)
        judge_provider = self._find_judge_provider(reader.default_test, cases)
        judge_settings = _choose_judge_settings(judge_provider, providers)
        converter = AssertionConverter(directory, judge_settings, self._omissions)
        tasks, graders = _build_tasks(cases, prompts, converter)

        settings: dict[str, Any] = {"graders": graders} if graders else {}
        if converter.uses_judge:
            settings["judge"] = judge_settings
            if not judge_provider:
                self._notes.append(f"The config names no grading model, so judges use {judge_settings['model']}.")
        settings |= self._convert_evaluate_options()
        adapters: Mapping[str, Any] = {"agent": agent.adapter} if agent else _list_variants(prompts, providers)
        files = {CONFIG_PATH: self._format_config(adapters, settings)} | (agent.files if agent else {})
        checked_tasks, unchecked_tasks = self._split_tasks(tasks, graders)
        files[_TASKS_PATH] = format_yaml({"tasks": checked_tasks})
        if unchecked_tasks:
            files[_UNCHECKED_TASKS_PATH] = format_yaml({"tasks": unchecked_tasks})
        files["eval/results/.gitignore"] = "*\n"
        self._add_notes(prompts, providers)
        return ImportedProject(files, len(checked_tasks), len(adapters), self._omissions.format_lines(), self._notes)

    def _convert_agent(
        self, fields: dict[str, Any], prompts: list[Prompt], cases: list[Case]
    ) -> tuple[AgentProvider, list[Prompt]]:
        """Return the agent, and the first prompt with the inputs that the agent takes."""
        agent = convert_agent_provider(fields, self._path.parent, self._output_directory, self._omissions)
        if not prompts:
            raise UnsupportedError("it has no prompt that can be converted")
        texts = [prompt if isinstance(prompt, str) else dump_json(prompt) for prompt in prompts[0].rendered_prompts]
        inputs = [agent.build_input(text, case.variables) for text, case in zip(texts, cases, strict=True)]
        if len(prompts) > 1:
            self._omissions.add("the prompts after the first, which is part of each task's input", "prompts")
        return agent, [replace(prompts[0], inputs=inputs, is_prerendered=False)]

    def _add_notes(self, prompts: list[Prompt], providers: list[Provider]) -> None:
        for prompt in prompts:
            if prompt.is_prerendered:
                self._notes.append(f"{prompt.label} is not a plain template, so each task has it already rendered.")
        if any(provider.tools for provider in providers):
            self._notes.append("A tool call is a step here, and not output. Check it with tool_calls, not as text.")

    def _find_judge_provider(self, default_test: dict[str, Any], cases: list[Case]) -> Provider | None:
        """Return the default grading provider, or else the first that a test or a rubric names."""
        entries = [default_test["options"].get("provider")]
        for case in cases:
            entries.append(case.options.get("provider"))
            assertions = [item for item in case.default_assertions + case.assertions if isinstance(item, dict)]
            entries += [item.get("provider") for item in assertions if "similar" not in str(item.get("type"))]
        if entry := next(filter(None, entries), None):
            with self._omissions.catch("options.provider", prefix="the judge's provider: "):
                return convert_provider(entry, self._path.parent, self._omissions, "options.provider")
        return None

    def _convert_evaluate_options(self) -> dict[str, Any]:
        options = require_mapping(self._config.get("evaluateOptions"), "evaluateOptions")
        self._omissions.add_unknown_keys(options, (*_EVALUATE_OPTIONS, "cache", "showProgressBar"), "evaluateOptions")
        return {name: options[key] for key, name in _EVALUATE_OPTIONS.items() if key in options}

    def _format_config(self, adapters: Mapping[str, Any], settings: dict[str, Any]) -> str:
        """Return a config that gates the first of `adapters`, with a matrix of all if there are several."""
        run: dict[str, Any] = {"eval_set": _TASKS_PATH}
        if adapters:
            run["adapter"] = next(iter(adapters.values()))
        else:
            self._omissions.add("the agent. Set run.adapter to a function that takes a task's input", CONFIG_PATH)
        text = format_yaml({"run": run | settings | {"outputs": _OUTPUTS}}) + _BASELINE_COMMENT
        if len(adapters) > MAX_VARIANTS:
            self._omissions.add(f"the combinations after the first {MAX_VARIANTS}", "prompts and providers")
        if len(adapters) > 1:
            text += format_yaml({"matrix": dict(islice(adapters.items(), MAX_VARIANTS))})
        return text

    def _split_tasks(self, tasks: list[dict[str, Any]], graders: list[Description]) -> tuple[list[Any], list[Any]]:
        """Return the tasks of the eval set, and those that a run would reject because nothing can fail them."""
        checked_tasks: list[Any] = []
        unchecked_tasks: list[Any] = []
        for task in tasks:
            can_fail = any("policy" not in description for description in graders + task.get("assertions", []))
            (checked_tasks if can_fail else unchecked_tasks).append(task)
        if not checked_tasks:
            self._notes.append(f"No task has an assertion. Add some in {_TASKS_PATH}, or graders in {CONFIG_PATH}.")
            return unchecked_tasks, []
        if unchecked_tasks:
            test_count = format_count(len(unchecked_tasks), "test")
            self._notes.append(f"{_UNCHECKED_TASKS_PATH} has {test_count} that nothing checks. Runs leave it out.")
        return checked_tasks, unchecked_tasks


def _choose_judge_settings(judge_provider: Provider | None, providers: list[Provider]) -> dict[str, Any]:
    if judge_provider:
        return judge_provider.settings
    if not providers:
        return _DEFAULT_JUDGE_SETTINGS
    return {key: value for key, value in providers[0].settings.items() if key not in ("temperature", "max_tokens")}


def _list_variants(prompts: list[Prompt], providers: list[Provider]) -> dict[str, Description]:
    """Return the chat adapter of each combination of a provider and a prompt, by its name."""
    adapters = {}
    label_counts: Counter[str] = Counter()
    for provider in providers:
        for prompt in prompts:
            if provider.prompt_labels and not any(_matches_label(prompt, label) for label in provider.prompt_labels):
                continue
            adapter = {"type": "chat"} | provider.settings
            if prompt.template is not None:
                adapter["prompt"] = prompt.template
            if provider.tools:
                adapter["tools"] = provider.tools
            label = f"{provider.label} {prompt.label}" if len(prompts) > 1 else provider.label
            adapters[create_unique_slug(label, label_counts)] = adapter
    return adapters


def _matches_label(prompt: Prompt, label: str) -> bool:
    return prompt.label == label or (label.endswith("*") and prompt.label.startswith(label[:-1]))


def _build_tasks(
    cases: list[Case], prompts: list[Prompt], converter: AssertionConverter
) -> tuple[list[dict[str, Any]], list[Description]]:
    """Return the tasks, and the graders: the assertions of `defaultTest`, if they are the same for every task."""
    conversions = [converter.convert_case(case) for case in cases]
    graders = conversions[0][0]
    if any(default_descriptions != graders for default_descriptions, _, _ in conversions):
        graders = []
    tasks = []
    id_counts: Counter[str] = Counter()
    for index, (case, (default_descriptions, descriptions, unconverted)) in enumerate(
        zip(cases, conversions, strict=True)
    ):
        input_data = {} if prompts else dict(case.variables)
        for prompt in prompts:
            input_data |= prompt.inputs[index]
        name = case.description or " ".join(map(format_variable, (case.variables or input_data).values()))
        task = {
            "task_id": create_unique_slug(name, id_counts),
            "name": truncate_text(" ".join(name.split()), 80) or "test",
        }
        assertions = descriptions if graders else default_descriptions + descriptions
        tasks.append(task | {"input_data": input_data} | _build_optional_fields(case, assertions, unconverted))
    return tasks, graders


def _build_optional_fields(case: Case, assertions: list[Description], unconverted: list[Any]) -> dict[str, Any]:
    metadata = dict(case.metadata)
    fields: dict[str, Any] = {"assertions": assertions}
    for key in ("category", "difficulty"):
        fields[key] = format_variable(metadata.pop(key, None))
    fields["tags"] = [format_variable(tag) for tag in as_list(metadata.pop("tags", None))]
    # Nested, because a run reads a metadata key such as `expected` as the task's expected output.
    source_fields = {"metadata": metadata, "unconverted_assertions": unconverted}
    fields["metadata"] = {}
    if "context" in case.variables:
        fields["metadata"]["context"] = case.variables["context"]
    if metadata or unconverted:
        fields["metadata"]["promptfoo"] = {key: value for key, value in source_fields.items() if value}
    return {key: value for key, value in fields.items() if value}
