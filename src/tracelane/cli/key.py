"""`tlane key create`, `list` and `revoke`"""

import argparse

from tracelane.cli.options import add_client_subcommand, create_client, parse_future_time
from tracelane.client.api import JsonObject
from tracelane.formatting import format_usd
from tracelens.cli.console import format_table, print_escaped, print_notice, print_stdout
from tracelens.support.errors import InputError
from tracelens.support.formatting import format_escaped_json

_SCOPES = ("chat", "ingest", "prompt", "read", "admin")
_KEY_HEADINGS = ("Prefix", "Name", "Tenant", "Scopes", "State", "Expires", "Per minute", "Spent", "Budget", "Id")


def configure_parser(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(metavar="ACTION", required=True)

    create_parser = add_client_subcommand(
        subparsers, "create", "create a key, and print it only once", create_key, has_json_output=True
    )
    add_argument = create_parser.add_argument
    add_argument("--name", required=True, help="a name that describes the key's purpose")
    add_argument("--scope", nargs="+", action="extend", choices=_SCOPES, help="default: chat ingest")
    add_argument("--tenant", default="default", help="created if it does not exist (default: default)")
    add_argument("--expires", type=parse_future_time, metavar="TIME", help="like 90d or 2027-03-01")
    add_argument("--rate-limit", type=int, metavar="N", help="maximum requests per minute")
    add_argument("--budget", type=float, metavar="USD", help="maximum cost per calendar month, in UTC")

    add_client_subcommand(subparsers, "list", "list the keys, with this month's cost", list_keys, has_json_output=True)

    revoke_parser = add_client_subcommand(subparsers, "revoke", "revoke a key immediately", revoke_key)
    revoke_parser.add_argument("key", help="the key's id, prefix or unique name")


def create_key(arguments: argparse.Namespace) -> int:
    request = {
        "name": arguments.name,
        "scope": arguments.scope or ["chat", "ingest"],
        "tenant": arguments.tenant,
        "expires_at": arguments.expires,
        "rate_limit_rpm": arguments.rate_limit,
        "budget_usd_monthly": arguments.budget,
    }
    key = create_client(arguments).request_json("POST", "/v1/keys", request)
    scopes = " ".join(key["scope"])
    print_notice(f"made {key['id']} for the tenant {key['tenant']}, with the scopes {scopes}. It is shown only now")
    if arguments.json:
        print_stdout(format_escaped_json(key))
    else:
        print_escaped(key["rawKey"])
    return 0


def list_keys(arguments: argparse.Namespace) -> int:
    keys = create_client(arguments).request_json("GET", "/v1/keys")
    if arguments.json:
        print_stdout(format_escaped_json(keys))
    else:
        print_stdout(format_table([_KEY_HEADINGS, *map(_build_key_row, keys)]))
    return 0


def revoke_key(arguments: argparse.Namespace) -> int:
    client = create_client(arguments)
    key = _select_key(client.request_json("GET", "/v1/keys"), arguments.key)
    client.request_json("DELETE", f"/v1/keys/{key['id']}")
    print_escaped(f"Revoked {key['keyPrefix']} ({key['name']}).")
    return 0


def _select_key(keys: list[JsonObject], identifier: str) -> JsonObject:
    """Return the one unrevoked key that `identifier` matches, or else a revoked one, so that revoking is idempotent.

    The errors do not quote `identifier`, because it may be a complete key.
    """
    matches = [key for key in keys if identifier in (key["id"], key["name"]) or identifier.startswith(key["keyPrefix"])]
    if not matches:
        raise InputError("No key matches that. Pass an id from `tlane key list`.")
    unrevoked_matches = [key for key in matches if key["state"] != "revoked"]
    if len(unrevoked_matches) > 1:
        raise InputError("Several keys match that. Pass an id from `tlane key list`.")
    return (unrevoked_matches or matches)[0]


def _build_key_row(key: JsonObject) -> list[object]:
    expiry_date = key["expiresAt"][: len("YYYY-MM-DD")] if key["expiresAt"] else "-"
    budget_usd = key["budgetUsdMonthly"]
    return [
        key["keyPrefix"],
        key["name"],
        key["tenant"],
        " ".join(key["scope"]),
        key["state"],
        expiry_date,
        key["rateLimitRpm"] or "-",
        format_usd(key["spentUsdThisMonth"]),
        "-" if budget_usd is None else format_usd(budget_usd),
        key["id"],
    ]
