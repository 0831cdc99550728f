"""`tlane verify` rejects every change to the meaning of a gateway's export."""

import copy
import json
import string
from base64 import b64decode

import pytest
from hypothesis import assume, given, settings, strategies as st

from support.gateway import DATABASE_BACKENDS, PROVIDER_KEY, InProcessGateway, create_database
from support.isolation import isolate_environment, isolate_secrets
from support.ledger import (
    TRUSTED_LOG_FLAGS,
    MockRekor,
    encode_compact_json,
    export_ledger,
    fetch_key_flag,
    read_export,
    run_verify,
    verify_export,
    write_export,
)
from support.mock_provider import MockProvider

SEEDED_SETTINGS = settings(max_examples=100, derandomize=True, database=None, deadline=None)
JSON_SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
JSON_VALUES = JSON_SCALARS | st.lists(JSON_SCALARS) | st.dictionaries(st.text(), JSON_SCALARS)


class SampleExport:
    """The original content of a valid export. Each check overwrites the file at `path` with a modified copy."""

    def __init__(self, path, flags):
        self.path = path
        self.flags = flags
        self.content = path.read_bytes()
        self.lines = self.content.decode().splitlines()
        self.records = read_export(path)

    def assert_exit_code(self, expected_exit_code):
        output = run_verify(self.path, *self.flags, expected_exit_code=expected_exit_code)
        assert output.startswith("tlane verify: ")

    def assert_lines_rejected(self, lines):
        write_export(self.path, lines)
        self.assert_exit_code(1)

    def assert_record_rejected(self, index, record):
        self.assert_lines_rejected([*self.lines[:index], record, *self.lines[index + 1 :]])


def record_batch(gateway, call_count):
    for _ in range(call_count):
        gateway.send_chat(headers={"x-business-reference": 'order "7"'})
    return export_ledger(gateway)


@pytest.fixture(scope="module", params=DATABASE_BACKENDS.values())
def export(request, tmp_path_factory):
    """Six rows, in anchored and unanchored batches."""
    with (
        isolate_environment({"PROVIDER_KEY": PROVIDER_KEY}),
        isolate_secrets(),
        create_database(request, request.param) as database_url,
        MockProvider() as provider,
        MockRekor() as rekor,
        InProcessGateway(tmp_path_factory.mktemp("export"), provider, database_url) as gateway,
    ):
        gateway.start(rekor_url=rekor.url)
        record_batch(gateway, 1)
        record_batch(gateway, 3)
        rekor.build_response = lambda body: (503, {})
        path = record_batch(gateway, 2)
        flags = (fetch_key_flag(gateway), *TRUSTED_LOG_FLAGS)
    report = verify_export(path, *flags)
    assert report["signed_batches"] > report["anchors_included"] >= 2
    return SampleExport(path, flags)


def iterate_paths(value, prefix=()):
    """Yield the keys and indexes that lead to each value nested in `value`."""
    if isinstance(value, dict):
        members = value.items()
    elif isinstance(value, list):
        members = enumerate(value)
    else:
        return
    for key, member in members:
        yield (*prefix, key)
        yield from iterate_paths(member, (*prefix, key))


def get_nested_value(value, path):
    for key in path:
        value = value[key]
    return value


def list_equivalent_encodings(value):
    """Return the other values that a lenient parser would read as `value`."""
    if isinstance(value, int):
        encodings = [str(value), float(value)]
        if value < 2:
            encodings.append(bool(value))
        return encodings
    if not isinstance(value, str):
        return []
    unpadded = value.rstrip("=")
    encodings = {value.upper(), value.replace("-", ""), unpadded, f"0{value}", f"{value}\n", f" {value}"}
    with_unused_bit_set = unpadded[:-1] + chr(ord(unpadded[-1]) + 1) + "=" * value.count("=")
    if value.endswith("=") and b64decode(with_unused_bit_set) == b64decode(value):
        encodings.add(with_unused_bit_set)
    return sorted(encodings - {value})


def iterate_field_edits(original_record, path):
    """Yield the record with the value at `path` nulled, re-encoded, deleted, duplicated, or copied to a new field."""
    record = copy.deepcopy(original_record)
    parent = get_nested_value(record, path[:-1])
    key = path[-1]
    value = parent[key]
    for replacement in [None, *list_equivalent_encodings(value)]:
        parent[key] = replacement
        yield record
    del parent[key]
    yield record
    if isinstance(parent, list):
        parent[key:key] = [value, value]
        yield record
    else:
        parent |= {"extra": value, key: value}
        yield record
        yield encode_compact_json(record).replace('"extra"', f'"{key}"')


def test_export_with_any_line_deleted_duplicated_or_moved_fails(export):
    lines = export.lines
    for source_index, line in enumerate(lines):
        other_lines = lines[:source_index] + lines[source_index + 1 :]
        export.assert_lines_rejected(other_lines)
        for target_index in range(len(lines)):
            export.assert_lines_rejected([*lines[: target_index + 1], line, *lines[target_index + 1 :]])
            if target_index != source_index:
                export.assert_lines_rejected([*other_lines[:target_index], line, *other_lines[target_index:]])


def test_export_with_any_field_deleted_duplicated_reencoded_or_added_fails(export):
    line_count = len(export.lines)
    for index in (0, 2, 5, line_count - 2, line_count - 1):  # each kind of row, and each kind of anchor
        for path in iterate_paths(export.records[index]):
            for record in iterate_field_edits(export.records[index], path):
                export.assert_record_rejected(index, record)


@SEEDED_SETTINGS
@given(st.data())
def test_export_with_any_field_value_replaced_fails(export, data):
    index = data.draw(st.sampled_from(range(len(export.records))))
    record = copy.deepcopy(export.records[index])
    path = data.draw(st.sampled_from(list(iterate_paths(record))))
    values_at_path = [get_nested_value(other, path) for other in export.records if path in iterate_paths(other)]
    value = data.draw(st.sampled_from(values_at_path) | JSON_VALUES)
    assume(encode_compact_json(value) != encode_compact_json(get_nested_value(record, path)))
    get_nested_value(record, path[:-1])[path[-1]] = value
    export.assert_record_rejected(index, record)


def edit_random_byte(original_content, operation, rng):
    content = bytearray(original_content)
    offset = rng.randrange(len(content) - 1)
    new_byte = rng.choice([rng.randrange(256), ord(rng.choice(string.printable)), content[offset] ^ 1])
    match operation:
        case "replace":
            content[offset] = new_byte
        case "delete":
            del content[offset]
        case "insert":
            content.insert(offset, new_byte)
        case "swap":
            content[offset], content[offset + 1] = content[offset + 1], content[offset]
        case "truncate":
            del content[offset:]
    return content


def try_parse_records(content):
    try:
        return [json.loads(line.decode()) for line in content.split(b"\n") if line.strip()]
    except ValueError:
        return None


@settings(SEEDED_SETTINGS, max_examples=300)
@given(st.randoms(use_true_random=True), st.sampled_from(["replace", "delete", "insert", "swap", "truncate"]))
def test_export_with_any_byte_edited_fails_unless_its_json_is_equal(export, rng, operation):
    content = edit_random_byte(export.content, operation, rng)
    export.path.write_bytes(content)
    export.assert_exit_code(0 if try_parse_records(content) == export.records else 1)


def test_export_with_other_line_endings_bom_or_key_order_passes(export):
    with_bom_and_blank_lines = b"\xef\xbb\xbf" + export.content.replace(b"\n", b"\r\n\r\n")
    with_sorted_keys = "\n".join(json.dumps(record, sort_keys=True) for record in export.records).encode()
    for content in (with_bom_and_blank_lines, with_sorted_keys):
        export.path.write_bytes(content)
        assert verify_export(export.path, *export.flags, "--whole", "--offline")["rows_seen"] == 6
