"""`tlane prompt promote`, `rollback`, `policy` and `delete`"""

import argparse
from pathlib import Path

from tracelane.cli.dataset import get_dataset
from tracelane.cli.options import (
    Subparsers,
    add_prompt_subcommand,
    add_version_arguments,
    create_client,
    parse_fraction,
    parse_uuid,
)
from tracelane.client.api import GatewayClient, GatewayClientError, JsonObject, build_api_path
from tracelane.prompts.names import ENVIRONMENTS
from tracelens.cli.console import format_table, print_escaped, print_stdout
from tracelens.support.errors import InputError
from tracelens.support.formatting import format_percent

_POLICY_HEADINGS = ("Environment", "Min threshold", "Max error rate", "Dataset", "Assertions", "Comparison")


def add_release_subcommands(subparsers: Subparsers) -> None:
    promote_parser = add_prompt_subcommand(
        subparsers, "promote", "release a version that passed an eval", promote_version
    )
    add_version_arguments(promote_parser, is_required=True)
    _add_env_argument(promote_parser, "--from", "from_env", default="staging")
    _add_env_argument(promote_parser, "--to", "to_env", default="production")
    evidence_group = promote_parser.add_mutually_exclusive_group()
    evidence_group.add_argument("--eval-run", type=parse_uuid, metavar="UUID", help="a passing run of this version")
    evidence_group.add_argument("--override", metavar="REASON", help="skip the gate; the ledger records the reason")

    rollback_parser = add_prompt_subcommand(
        subparsers, "rollback", "return to a version that the environment has served", roll_back_version
    )
    add_version_arguments(rollback_parser, is_required=True)
    rollback_parser.add_argument("--reason", default="")
    _add_env_argument(rollback_parser, "--env", "env", default="production")

    policy_parser = add_prompt_subcommand(
        subparsers, "policy", "show or set an environment's requirements for promotion", update_and_show_policies
    )
    _add_env_argument(policy_parser, "--env", "env", default="production")
    add_argument = policy_parser.add_argument
    add_argument(
        "--min-threshold",
        type=parse_fraction,
        metavar="SCORE",
        help="the run's minimum --threshold (default: that of the run that promoted the served version)",
    )
    add_argument("--max-error-rate", type=parse_fraction, metavar="RATE", help="default: 0.1")
    add_argument("--dataset", metavar="NAME", help="the run must use this dataset's newest snapshot")
    add_argument("--suite-file", type=Path, metavar="PATH", help="the run must have these assertions")
    add_argument(
        "--require-against",
        action=argparse.BooleanOptionalAction,
        help="the run must be compared with the served version, by --against",
    )
    add_argument("--clear", action="store_true", help="remove the current requirements")

    add_prompt_subcommand(
        subparsers,
        "delete",
        "stop serving a prompt in all environments; its versions and history remain",
        delete_prompt,
    )


def _add_env_argument(parser: argparse.ArgumentParser, flag: str, destination: str, default: str) -> None:
    parser.add_argument(flag, dest=destination, choices=ENVIRONMENTS, default=default, help=f"default: {default}")


def promote_version(arguments: argparse.Namespace) -> int:
    request = {
        "from_env": arguments.from_env,
        "to_env": arguments.to_env,
        "eval_run_id": arguments.eval_run,
        "override_reason": arguments.override,
        "to_version_id": arguments.version_id,
    }
    return _request_release(create_client(arguments), arguments.name, "promote", request)


def roll_back_version(arguments: argparse.Namespace) -> int:
    request = {"env": arguments.env, "reason": arguments.reason, "to_version_id": arguments.version_id}
    return _request_release(create_client(arguments), arguments.name, "rollback", request)


def update_and_show_policies(arguments: argparse.Namespace) -> int:
    """Merge the flags into the policy of `--env`, or replace it with `--clear`. Then print every policy."""
    client = create_client(arguments)
    policy_path = build_api_path("prompts", arguments.name, "policy")
    if requirements := _build_requirements(client, arguments):
        current_policy = {} if arguments.clear else _fetch_policies(client, arguments.name).get(arguments.env, {})
        client.request_json("PUT", policy_path, current_policy | requirements, env=arguments.env)
    elif arguments.clear:
        client.request_json("DELETE", policy_path, env=arguments.env)
    rows = [_build_policy_row(client, env, policy) for env, policy in _fetch_policies(client, arguments.name).items()]
    if rows:
        print_stdout(format_table([_POLICY_HEADINGS, *rows]))
    else:
        print_stdout(
            "No environment has a policy. A promotion requires a passing run whose threshold is above 0, "
            "and at least that of the run that promoted the served version."
        )
    return 0


def delete_prompt(arguments: argparse.Namespace) -> int:
    client = create_client(arguments)
    # DELETE succeeds for an unknown prompt, but a misspelled name should be an error.
    client.request_json("GET", build_api_path("prompts", arguments.name, "environments"))
    client.request_json("DELETE", build_api_path("prompts", arguments.name))
    print_escaped(f"No environment serves {arguments.name} now. `tlane prompt rollback` restores a version.")
    return 0


def _request_release(client: GatewayClient, prompt_name: str, action: str, request: JsonObject) -> int:
    """Request a promotion or a rollback, print the gateway's decision, and return the exit code."""
    try:
        decision = client.request_json("POST", build_api_path("prompts", prompt_name, action), request)
    except GatewayClientError as error:
        if not error.code.startswith("blocked"):
            raise
        print_escaped(f"BLOCKED ({error.code}): {error}")
        return 1
    message = f"{decision['to_env']} now serves version {decision['to_version_number']} of {prompt_name}"
    if decision["from_version_number"]:
        message += f", instead of version {decision['from_version_number']}"
    print_escaped(f"{message} ({decision['decision']}).")
    return 0


def _build_requirements(client: GatewayClient, arguments: argparse.Namespace) -> JsonObject:
    requirements = {
        "min_threshold": arguments.min_threshold,
        "max_error_rate": arguments.max_error_rate,
        "require_against": arguments.require_against,
    }
    if arguments.dataset:
        requirements["dataset_id"] = get_dataset(client, arguments.dataset)["dataset_id"]
    if arguments.suite_file:
        from tracelane.evals.schemas import hash_assertions, read_suite  # imports pydantic

        assertions = read_suite(arguments.suite_file).assertions
        if not assertions:
            raise InputError(
                f"{arguments.suite_file} has no suite-level assertions to require. "
                "To require the cases' assertions, require their dataset with --dataset."
            )
        requirements["assertions_sha256"] = hash_assertions(assertions)
    return {name: value for name, value in requirements.items() if value is not None}


def _fetch_policies(client: GatewayClient, prompt_name: str) -> dict[str, JsonObject]:
    environments = client.request_json("GET", build_api_path("prompts", prompt_name, "environments"))
    return {environment["env"]: environment["policy"] for environment in environments if environment["policy"]}


def _build_policy_row(client: GatewayClient, env: str, policy: JsonObject) -> list[object]:
    return [
        env,
        "default" if policy["min_threshold"] is None else policy["min_threshold"],
        format_percent(policy["max_error_rate"]),
        get_dataset(client, policy["dataset_id"])["name"] if policy["dataset_id"] else "any",
        policy["assertions_sha256"][:12] if policy["assertions_sha256"] else "any",
        "required" if policy["require_against"] else "optional",
    ]
