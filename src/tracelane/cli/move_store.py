"""`tlane move-store`"""

import argparse

from tracelane.cli.options import add_store_arguments
from tracelens.cli.console import print_escaped
from tracelens.support.errors import InputError, require_extra
from tracelens.support.formatting import format_count


def configure_parser(parser: argparse.ArgumentParser) -> None:
    add_store_arguments(parser)
    parser.set_defaults(execute=move_store)


def move_store(arguments: argparse.Namespace) -> int:
    if not arguments.database_url:
        raise InputError("Name an empty PostgreSQL database with --database-url, or in TRACELANE_DATABASE_URL.")
    with require_extra("gateway"):
        from tracelane.store.transfer import transfer_store
    row_counts, backup_path = transfer_store(arguments.data_dir, arguments.database_url)
    span_count = format_count(row_counts["spans"], "span")
    ledger_row_count = format_count(row_counts["ledger"], "ledger row")
    print_escaped(
        f"Moved {span_count}, {ledger_row_count} and all else.",
        f"The old store is kept as {backup_path}. Next: `tlane serve`, with that database's address.",
        f"Gateways on other machines need TRACELANE_SIGNING_SEED, from {arguments.data_dir / 'signing-seed'}.",
    )
    return 0
