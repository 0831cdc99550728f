"""`tlane prompt create`, `list`, `versions`, `show` and `diff`. The other subcommands are in `prompt_release`."""

import argparse
from pathlib import Path

from tracelane.cli.options import (
    add_client_subcommand,
    add_prompt_subcommand,
    add_version_arguments,
    create_client,
    parse_prompt_name,
    print_records,
)
from tracelane.cli.prompt_release import add_release_subcommands
from tracelane.client.api import GatewayClient, GatewayClientError, JsonObject, build_api_path
from tracelane.formatting import format_utc_time
from tracelane.prompts.diff import diff_versions
from tracelane.prompts.names import ENVIRONMENTS
from tracelens.cli.console import format_table, print_escaped, print_notice, print_stdout, should_use_color
from tracelens.support.files import read_prompt
from tracelens.support.formatting import escape_control_characters, format_escaped_json, truncate_text
from tracelens.support.prompt_template import find_placeholders

_MAX_LIST_LIMIT = 500
_MAX_UNDECLARED_WARNINGS = 5
_ANSI_COLOR_BY_DIFF_MARKER = {"+": 32, "-": 31, "@": 36}  # green, red, cyan
_VERSION_HEADINGS = ("Version", "Id", "Hash", "Model")


def configure_parser(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(metavar="ACTION", required=True)

    create_parser = add_prompt_subcommand(
        subparsers, "create", "create a version, which staging then serves", create_version, has_json_output=True
    )
    content_group = create_parser.add_mutually_exclusive_group(required=True)
    content_group.add_argument("--file", type=Path, metavar="PATH", help="a file that contains the system prompt")
    content_group.add_argument("--content", metavar="TEXT", help="the system prompt")
    create_parser.add_argument("--model", help="the model to pin this version to")
    create_parser.add_argument("--variable", action="append", metavar="NAME", help="declare {{NAME}}; repeatable")

    list_parser = add_client_subcommand(
        subparsers,
        "list",
        "list a prompt's promotions and rollbacks, or all prompts if NAME is omitted",
        list_prompts_or_history,
        has_json_output=True,
    )
    list_parser.add_argument("name", type=parse_prompt_name, metavar="NAME", nargs="?")
    _add_limit_argument(list_parser)

    versions_parser = add_prompt_subcommand(
        subparsers, "versions", "list a prompt's versions", list_versions, has_json_output=True
    )
    _add_limit_argument(versions_parser)

    show_parser = add_prompt_subcommand(
        subparsers, "show", "show each environment's version, or one version's text", show_prompt, has_json_output=True
    )
    show_parser.add_argument("--env", choices=ENVIRONMENTS)
    add_version_arguments(show_parser, is_required=False)

    diff_parser = add_prompt_subcommand(subparsers, "diff", "compare the text that two environments serve", show_diff)
    diff_parser.add_argument("--from-env", choices=ENVIRONMENTS, required=True)
    diff_parser.add_argument("--to-env", choices=ENVIRONMENTS, required=True)

    add_release_subcommands(subparsers)


def _add_limit_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--limit", type=_parse_limit, default=50, metavar="N", help=f"default: 50; at most {_MAX_LIST_LIMIT}"
    )


def _parse_limit(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= _MAX_LIST_LIMIT):
        raise argparse.ArgumentTypeError(f"must be an integer from 1 to {_MAX_LIST_LIMIT}, got {text!r}")
    return int(text)


def create_version(arguments: argparse.Namespace) -> int:
    content = read_prompt(arguments.file) if arguments.file else arguments.content
    request = {"content": content, "model_pin": arguments.model, "template_variables": arguments.variable}
    path = build_api_path("prompts", arguments.name, "versions")
    version = create_client(arguments).request_json("POST", path, request)
    if "staging" in version["environments"]:
        staging_status = "and staging serves it"
    else:
        staging_status = "which staging's policy keeps out until it is promoted"
    print_notice(f"this is version {version['version_number']} of {arguments.name}, {staging_status}")
    _warn_about_variable_mismatch(find_placeholders(content), set(arguments.variable or ()))
    if arguments.json:
        print_stdout(format_escaped_json(version))
    else:
        print_escaped(version["prompt_version_id"])
    return 0


def list_prompts_or_history(arguments: argparse.Namespace) -> int:
    client = create_client(arguments)
    if arguments.name is None:
        prompts = client.request_json("GET", build_api_path("prompts"), limit=arguments.limit)
        print_records(prompts, ("Prompt", "Versions", "Served"), _build_prompt_row, as_json=arguments.json)
        return 0
    decisions = client.request_json("GET", build_api_path("prompts", arguments.name, "history"), limit=arguments.limit)
    headings = ("When (UTC)", "Action", "Environment", "Version", "Decision", "Eval run", "Notes")
    print_records(decisions, headings, _build_decision_row, as_json=arguments.json)
    return 0


def list_versions(arguments: argparse.Namespace) -> int:
    path = build_api_path("prompts", arguments.name, "versions")
    versions = create_client(arguments).request_json("GET", path, limit=arguments.limit)
    headings = (*_VERSION_HEADINGS, "Created (UTC)", "Served in")
    print_records(versions, headings, _build_version_row, as_json=arguments.json)
    return 0


def show_prompt(arguments: argparse.Namespace) -> int:
    client = create_client(arguments)
    versions_by_env: dict[str | None, JsonObject]
    if arguments.version_id:
        path = build_api_path("prompts", arguments.name, "versions", arguments.version_id)
        versions_by_env = {None: client.request_json("GET", path)}
    else:
        versions_by_env = _fetch_served_versions(client, arguments.name, arguments.env)
    if arguments.json:
        print_stdout(format_escaped_json([{"env": env, **version} for env, version in versions_by_env.items()]))
    elif versions_by_env:
        rows = [[env or "-", *_build_version_cells(version)] for env, version in versions_by_env.items()]
        print_stdout(format_table([("Environment", *_VERSION_HEADINGS), *rows]))
        if arguments.env or arguments.version_id:
            [version] = versions_by_env.values()
            print_stdout("\n".join(["", *map(_escape_line, version["content"].split("\n"))]))
    return 0


def show_diff(arguments: argparse.Namespace) -> int:
    client = create_client(arguments)
    from_version = _fetch_served_version(client, arguments.name, arguments.from_env)
    to_version = _fetch_served_version(client, arguments.name, arguments.to_env)
    from_label = f"{arguments.from_env} (version {from_version['version_number']})"
    to_label = f"{arguments.to_env} (version {to_version['version_number']})"
    diff_lines = diff_versions(from_version, to_version)
    if not diff_lines:
        print_stdout(f"{from_label} and {to_label} do not differ.")
        return 0
    use_color = should_use_color()
    for line in map(_escape_line, [f"--- {from_label}", f"+++ {to_label}", *diff_lines]):
        color = _ANSI_COLOR_BY_DIFF_MARKER.get(line[0]) if use_color else None
        print_stdout(f"\x1b[{color}m{line}\x1b[0m" if color else line)
    return 0


def _warn_about_variable_mismatch(placeholders: set[str], declared_variables: set[str]) -> None:
    for name in sorted(placeholders - declared_variables)[:_MAX_UNDECLARED_WARNINGS]:
        print_notice(f"warning: {{{{{name}}}}} stays as it is. To have it filled in, pass --variable {name}")
    for name in sorted(declared_variables - placeholders):
        print_notice(f"warning: the prompt has no {{{{{name}}}}}")


def _fetch_served_version(client: GatewayClient, name: str, env: str) -> JsonObject:
    version: JsonObject = client.request_json("GET", build_api_path("prompts", name, "configuration"), env=env)
    return version


def _fetch_served_versions(client: GatewayClient, name: str, requested_env: str | None) -> dict[str | None, JsonObject]:
    """Return the version in `requested_env`, or in every environment. Print a notice for one that serves none."""
    envs = [requested_env] if requested_env else ENVIRONMENTS
    versions_by_env: dict[str | None, JsonObject] = {}
    for env in envs:
        try:
            versions_by_env[env] = _fetch_served_version(client, name, env)
        except GatewayClientError as error:
            if error.code != "nothing_served":
                raise
            if requested_env or env != "dev":
                print_notice(str(error))
    return versions_by_env


def _escape_line(line: str) -> str:
    return escape_control_characters(line.expandtabs(4))


def _build_prompt_row(prompt: JsonObject) -> list[object]:
    served_versions = ", ".join(f"{entry['env']} {entry['version_number']}" for entry in prompt["active"])
    return [prompt["name"], prompt["versions"], served_versions]


def _build_version_cells(version: JsonObject) -> list[object]:
    """Return the cells under `_VERSION_HEADINGS`."""
    short_hash = version["sha256_hex"][:12]
    return [version["version_number"], version["prompt_version_id"], short_hash, version["model_pin"] or "-"]


def _build_version_row(version: JsonObject) -> list[object]:
    environments = ", ".join(version.get("environments", ()))
    return [*_build_version_cells(version), format_utc_time(version["created_at_ms"]), environments]


def _build_decision_row(decision: JsonObject) -> list[object]:
    return [
        format_utc_time(decision["at_micros"] / 1000),
        decision["action"],
        decision["to_env"],
        f"{decision['from_version_number'] or '-'} -> {decision['to_version_number']}",
        decision["decision"],
        decision["eval_run_id"] or "-",
        truncate_text(decision["notes"], 120),
    ]
