"""`tlane dataset`"""

import argparse
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from tracelane.cli.options import CommandHandler, Subparsers, add_client_subcommand, create_client, print_records
from tracelane.client.api import GatewayClient, JsonObject, build_api_path
from tracelane.formatting import format_utc_time
from tracelens.cli.console import format_command, format_table, print_escaped, print_notice, print_stdout
from tracelens.loaders.formats import FORMATS
from tracelens.support.errors import InputError, suggest_closest
from tracelens.support.formatting import format_count, format_escaped_json, format_value, truncate_text

_IMPORT_BATCH_BYTES = 2**22
_PAGE_SIZE = 200
_UUID_PATTERN = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_FREEZE_HELP = "create a snapshot afterwards"
_SNAPSHOT_HELP = "a snapshot's number or id (default: the current cases)"


def configure_parser(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(metavar="ACTION", required=True)
    add_client_subcommand(subparsers, "list", "list the datasets", list_datasets, has_json_output=True)

    import_parser = _add_dataset_subcommand(subparsers, "import", "add the cases of an eval set", import_eval_set)
    add_argument = import_parser.add_argument
    add_argument(
        "file", type=Path, metavar="FILE", help="a YAML, JSON, JSONL, CSV, xlsx or Parquet file, or a directory"
    )
    add_argument("--eval-set-format", choices=tuple(FORMATS), help="default: by suffix")
    add_argument("--input-field", default="input", metavar="NAME", help="the input column (default: input)")
    add_argument("--expected-field", metavar="NAME", help="the expected output's column (default: by its name)")
    add_argument("--metadata-fields", nargs="+", metavar="NAME", help="the columns to store as metadata (default: all)")
    add_argument("--freeze", action="store_true", help=_FREEZE_HELP)

    add_parser = _add_dataset_subcommand(subparsers, "add", "add a recorded model call as a case", add_case_from_trace)
    add_argument = add_parser.add_argument
    add_argument("--trace", required=True, metavar="ID")
    add_argument(
        "--span",
        metavar="ID",
        help="use this model call's whole input (default: the input up to the trace's last user message)",
    )
    add_argument("--expected", metavar="TEXT", help="the expected output")
    add_argument(
        "--variable",
        action="append",
        default=[],
        type=_parse_variable,
        metavar="NAME=TEXT",
        help="a value for {{NAME}}",
    )
    add_argument("--case-name", metavar="TEXT")
    add_argument("--freeze", action="store_true", help=_FREEZE_HELP)

    _add_dataset_subcommand(subparsers, "freeze", "create a snapshot, on which evals run", freeze_dataset)

    show_parser = _add_dataset_subcommand(
        subparsers, "show", "show a dataset's snapshots and cases", show_dataset, has_json_output=True
    )
    show_parser.add_argument("--snapshot", metavar="N", help=_SNAPSHOT_HELP)
    show_parser.add_argument("--limit", type=int, default=20, metavar="N", help="maximum cases (default: 20)")

    export_parser = _add_dataset_subcommand(subparsers, "export", "write an eval set for `tracelens`", export_dataset)
    export_parser.add_argument("--snapshot", metavar="N", help=_SNAPSHOT_HELP)
    export_parser.add_argument(
        "--output", type=Path, required=True, metavar="FILE", help=".json, .jsonl, .csv or .yaml"
    )

    remove_parser = _add_dataset_subcommand(subparsers, "remove", "remove a case; snapshots retain it", remove_case)
    remove_parser.add_argument("case", metavar="CASE", help="the case's id, from `tlane dataset show`")

    _add_dataset_subcommand(subparsers, "delete", "delete a dataset", delete_dataset)


def _add_dataset_subcommand(
    subparsers: Subparsers, name: str, summary: str, execute: CommandHandler, *, has_json_output: bool = False
) -> argparse.ArgumentParser:
    parser = add_client_subcommand(subparsers, name, summary, execute, has_json_output=has_json_output)
    parser.add_argument("name", metavar="NAME", help="the dataset's name or id")
    return parser


def _parse_variable(text: str) -> tuple[str, str]:
    name, separator, value = text.partition("=")
    if not (name and separator):
        raise argparse.ArgumentTypeError(f"must be NAME=TEXT, like plan=gold, got {text!r}")
    return name, value


def list_datasets(arguments: argparse.Namespace) -> int:
    datasets = _fetch_datasets(create_client(arguments))
    print_records(datasets, ("Dataset", "Cases", "Newest snapshot", "Id"), _build_dataset_row, as_json=arguments.json)
    return 0


def import_eval_set(arguments: argparse.Namespace) -> int:
    # Imported on use, because they load pydantic.
    from tracelane.datasets.case_encoding import encode_eval_set, encode_import_line
    from tracelens.loaders.eval_sets import load_eval_set

    eval_set = load_eval_set(
        arguments.file,
        arguments.eval_set_format,
        arguments.input_field,
        arguments.metadata_fields,
        arguments.expected_field,
    )
    if eval_set.column_summary:
        print_notice(eval_set.column_summary)
    lines = [encode_import_line(case) for case in encode_eval_set(eval_set)]
    client = create_client(arguments)
    dataset_id = _get_or_create_dataset_id(client, arguments.name)
    totals = Counter[str]()
    for body in _batch_lines(lines):
        response = client.request_json("POST", build_api_path("datasets", dataset_id, "import"), body, format="tasks")
        totals.update({name: response[name] for name in ("added", "updated", "deduped", "rejected_count")})
        for rejection in response["rejected"]:
            print_notice(f"error: a case was rejected: {rejection['reason']}")
    added_count = format_count(totals["added"], "case")
    print_stdout(f"Added {added_count}, updated {totals['updated']:,}, and left {totals['deduped']:,} unchanged.")
    if totals["rejected_count"]:
        return 2
    _freeze_or_print_hint(arguments, client, dataset_id)
    return 0


def add_case_from_trace(arguments: argparse.Namespace) -> int:
    client = create_client(arguments)
    # Fail on an unknown trace id first, so that it creates no empty dataset.
    client.request_json("GET", build_api_path("traces", arguments.trace, "spans"))
    dataset_id = _get_or_create_dataset_id(client, arguments.name)
    request = {
        "trace_id": arguments.trace,
        "span_id": arguments.span,
        "name": arguments.case_name,
        "expected_output": arguments.expected,
        "variables": dict(arguments.variable),
    }
    response = client.request_json("POST", build_api_path("datasets", dataset_id, "items"), request)
    if response["added"]:
        print_escaped(f"Added the case {response['task_id']}.")
    elif response["updated"]:
        print_escaped(f"Updated the case {response['task_id']}.")
    else:
        print_escaped(f"The dataset already has the case {response['task_id']}.")
    if omitted_count := response["omitted_messages"]:
        print_stdout(
            f"Its input ends at the last user message, and omits {format_count(omitted_count, 'later message')} "
            "with tool calls and results. Pass --span to include them."
        )
    _freeze_or_print_hint(arguments, client, dataset_id)
    return 0


def freeze_dataset(arguments: argparse.Namespace) -> int:
    client = create_client(arguments)
    _create_snapshot(client, get_dataset(client, arguments.name)["dataset_id"])
    return 0


def show_dataset(arguments: argparse.Namespace) -> int:
    client = create_client(arguments)
    dataset = get_dataset(client, arguments.name)
    dataset_path = build_api_path("datasets", dataset["dataset_id"])
    snapshots = client.request_json("GET", f"{dataset_path}/snapshots")["snapshots"]
    page = client.request_json("GET", f"{dataset_path}/items", snapshot=arguments.snapshot, limit=arguments.limit)
    cases = page["items"]
    if arguments.json:
        print_stdout(format_escaped_json(dataset | {"snapshots": snapshots, "cases": cases}))
        return 0
    if snapshots:
        headings = ("Snapshot", "Cases", "Frozen (UTC)", "Id")
        print_stdout(format_table([headings, *map(_build_snapshot_row, snapshots)]) + "\n")
    else:
        print_stdout("No snapshot yet.\n")
    print_stdout(format_table([("Case", "Last message", "Expected", "Assertions"), *map(_build_case_row, cases)]))
    if omitted_count := page["total"] - len(cases):
        print_stdout(f"and {omitted_count:,} more")
    return 0


def export_dataset(arguments: argparse.Namespace) -> int:
    # Imported on use, because they load pydantic.
    from tracelens.core.task import Task
    from tracelens.loaders.eval_sets import save_eval_set

    client = create_client(arguments)
    export_path = build_api_path("datasets", get_dataset(client, arguments.name)["dataset_id"], "export")
    body = client.request_bytes("GET", export_path, format="tasks", snapshot=arguments.snapshot)
    tasks = [Task.model_validate_json(line) for line in body.splitlines()]
    save_eval_set(tasks, arguments.output)
    print_escaped(f"Wrote {format_count(len(tasks), 'case')} to {arguments.output}.")
    return 0


def remove_case(arguments: argparse.Namespace) -> int:
    client = create_client(arguments)
    dataset = get_dataset(client, arguments.name)
    client.request_json("DELETE", build_api_path("datasets", dataset["dataset_id"], "items", arguments.case))
    print_escaped(f"Removed the case {arguments.case}.")
    return 0


def delete_dataset(arguments: argparse.Namespace) -> int:
    client = create_client(arguments)
    dataset = get_dataset(client, arguments.name)
    client.request_json("DELETE", build_api_path("datasets", dataset["dataset_id"]))
    print_escaped(f"Deleted {dataset['name']}.")
    return 0


def get_dataset(client: GatewayClient, name_or_id: str) -> JsonObject:
    """Return the dataset that `name_or_id` identifies. Raise `InputError` unless exactly one matches."""
    datasets = _fetch_datasets(client)
    if dataset := _find_dataset(datasets, name_or_id):
        return dataset
    hint = suggest_closest(name_or_id, (dataset["name"] for dataset in datasets)) or " `tlane dataset list` shows them."
    raise InputError(f"There is no dataset {name_or_id!r}.{hint}")


def _get_or_create_dataset_id(client: GatewayClient, name_or_id: str) -> str:
    if _UUID_PATTERN.fullmatch(name_or_id):  # an unknown id is an error, and not the name of a new dataset
        return str(get_dataset(client, name_or_id)["dataset_id"])
    dataset = _find_dataset(_fetch_datasets(client), name_or_id)
    if dataset is None:
        dataset = client.request_json("POST", "/v1/datasets", {"name": name_or_id})
        print_notice(f"made the dataset {name_or_id}")
    return str(dataset["dataset_id"])


def _fetch_datasets(client: GatewayClient) -> list[JsonObject]:
    datasets = []
    cursor = "0"
    while cursor:
        page = client.request_json("GET", "/v1/datasets", limit=_PAGE_SIZE, cursor=cursor)
        datasets += page["datasets"]
        cursor = page["next_cursor"]
    return datasets


def _find_dataset(datasets: list[JsonObject], name_or_id: str) -> JsonObject | None:
    matches = [
        dataset for dataset in datasets if name_or_id == dataset["name"] or name_or_id.lower() == dataset["dataset_id"]
    ]
    if len(matches) > 1:
        raise InputError(f"{len(matches)} datasets are named {name_or_id!r}. Pass an id from `tlane dataset list`.")
    return matches[0] if matches else None


def _batch_lines(lines: Iterable[bytes]) -> Iterator[bytes]:
    """Join `lines` into request bodies. A body ends with the line that takes it to `_IMPORT_BATCH_BYTES`."""
    batch = bytearray()
    for line in lines:
        batch += line
        if len(batch) >= _IMPORT_BATCH_BYTES:
            yield bytes(batch)
            batch.clear()
    if batch:
        yield bytes(batch)


def _freeze_or_print_hint(arguments: argparse.Namespace, client: GatewayClient, dataset_id: str) -> None:
    if arguments.freeze:
        _create_snapshot(client, dataset_id)
    else:
        print_notice(f"evals run on snapshots. Next: {format_command('dataset', 'freeze', arguments.name)}")


def _create_snapshot(client: GatewayClient, dataset_id: str) -> None:
    snapshot = client.request_json("POST", build_api_path("datasets", dataset_id, "snapshots"))
    prefix = "Froze" if snapshot["created"] else "Nothing has changed since"
    case_count = format_count(snapshot["item_count"], "case")
    print_escaped(f"{prefix} snapshot {snapshot['number']}: {case_count}, id {snapshot['snapshot_id']}.")


def _build_dataset_row(dataset: JsonObject) -> list[object]:
    snapshot = dataset["newest_snapshot"]
    if snapshot is None:
        snapshot_status = "none"
    elif dataset["has_unfrozen_changes"]:
        snapshot_status = f"{snapshot['number']}, changed since"
    else:
        snapshot_status = str(snapshot["number"])
    return [dataset["name"], f"{dataset['items']:,}", snapshot_status, dataset["dataset_id"]]


def _build_snapshot_row(snapshot: JsonObject) -> list[object]:
    created_at = format_utc_time(snapshot["created_at_ms"])
    erased_note = f" ({snapshot['erased_item_count']} erased)" if snapshot["erased_item_count"] else ""
    return [snapshot["number"], f"{snapshot['item_count']}{erased_note}", created_at, snapshot["snapshot_id"]]


def _build_case_row(case: JsonObject) -> list[object]:
    if case.get("user"):
        last_message = f"simulated user: {case['user']['instructions']}"
    elif case.get("turns"):
        last_message = f"{format_count(len(case['turns']), 'turn')}: {case['turns'][-1]['input']}"
    else:
        last_message = format_value(case["input"][-1].get("content"))
    assertion_count = sum(len(item.get("assertions", ())) for item in [case, *case.get("turns", ())])
    expected_output = "-" if case["expected_output"] is None else format_value(case["expected_output"])
    return [case["task_id"], truncate_text(last_message, 60), truncate_text(expected_output, 60), assertion_count]
