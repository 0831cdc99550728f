"""Masking of personal data, and the `redact` setting."""

import gzip
import json
import re

import pytest
import yaml
from hypothesis import given, settings, strategies

from support.doc_examples import read_code
from support.paths import SHARED_DIRECTORY, requires_shared_data
from tracelane.providers.config import GatewayConfig
from tracelane.providers.content_config import ContentConfig
from tracelane.traces import masking
from tracelane.traces.masking import MAX_MATCH_BYTES, OMISSION_ATTRIBUTE, OMITTED_TEXT, Masker
from tracelens.support.errors import InputError
from tracelens.support.validation import validate_model

ALL_KINDS = ["email", "card", "phone", "ssn", "ip"]
EMPLOYEE_PATTERN = {"name": "employee", "pattern": r"EMP-\d{6}"}

# Each personal value is in angle brackets.
TEXTS_BY_KIND = {
    "email": [
        "Write to <ana.silva+trip@mail.example.co.uk>.",
        "'<o'brien@example.com>'",
        "<josé@münchen.de>",
        "请联系<li@example.cn>谢谢",
        "/users?email=<ana%40example.com>&page=2",
    ],
    "card": [
        "Use <4111 1111 1111 1111> 12/27",
        "<4111-1111-1111-1111> 123",
        "2027 <4111 1111 1111 1111>",
        "<5555555555554444>,<378282246310005>,<3056 930902 5904>",
        "<4111\u00a01111\u00a01111\u00a01111>.",
        "My card number is <1234 5678 9012 3456>",
        "card_id=<4111111111111111>",
    ],
    "phone": [
        "<+1 (415) 555-2671>",
        "<+14155552671> 12 times",
        "<+44 20 7946 0958>, <+33 6 12 34 56 78> or <+44 7700 900123>",
        "<(415) 555-2671> or <555-123-2002>x12 or <1-800-555-0199>",
        "user id: <415.555.2671>",
        "Tel. <020 7946 0958>",
        "call me at <4155552671>",
        "Phone:\n\t<4155552671>",
    ],
    "ssn": ["<123-45-6789>", "tax_id: <912-70-1234>", "My SSN is <123456789>."],
    "ip": [
        "from <203.0.113.7>:443",
        "http://<10.0.0.12>/admin",
        "client_ip=<198.51.100.4>.",
        "[<2001:db8::8a2e:370:7334>]:80 and <fe80::1> and <2001:0db8:0000:0000:0000:ff00:0042:8329>",
    ],
}
NON_PERSONAL_TEXTS = [
    "2027-01-08T14:16:08.123456+05:30, 2027-01-08 14:16:08, 20270108141608, 08.01.2027 14.16",
    "1799400000 1799400000000 1799400000000000 1799400000000000000",
    "4bf92f3577b34da6a3ce929d0e0e4736 a4111111111111111b 550e8400-e29b-41d4-a716-446655440000",
    "input_tokens=1234567, 128000 tokens",
    "v1.2.3.4, version 1.2.3.4, numpy==1.2.3.4, Chrome/120.0.0.0, 10.0.19041.1, 1.3.6.1.4.1, react@18.2.0-rc.beta",
    "$1,234,567.89, +1234567.89, 0.4111111111111111, 1.234.567.890, 4111111111111111.25",
    "Order #4111111111111111, order number 415-555-2671, ORD-415-555-2671, 112-4155552-6710001, id=4111111111111111",
    "4111 1111 1111 1112, 000-12-3456, 4155552671, gift_card_5832574",
    "127.0.0.1, 0.0.0.0, items[2000::2], face::add, 20:27:01:08, 2c:54:91:88:c9:e3",
    "icon@2x.png, git@github.com:org/repo, @pytest.mark.slow, support@production",
    "iPhone 1234567, phone_verified_at: 1799400000, +2027-01-08 14",
]


def build_masker(*rules):
    return Masker(ContentConfig(redact=list(rules)).redact)


@pytest.fixture(scope="module")
def masker():
    return build_masker(*ALL_KINDS, EMPLOYEE_PATTERN)


@pytest.fixture(scope="module")
def builtin_masker():
    return build_masker(*ALL_KINDS)


def mask_value(masker, value):
    return json.loads(masker.mask_json(json.dumps(value)))


@pytest.mark.parametrize(("kind", "template"), [(kind, text) for kind in ALL_KINDS for text in TEXTS_BY_KIND[kind]])
def test_personal_data_is_masked_in_text_and_nested_json(builtin_masker, kind, template):
    text = re.sub("[<>]", "", template)
    expected = re.sub("<.*?>", f"[{kind}]", template)
    assert builtin_masker.mask_text(text) == expected
    assert json.loads(mask_value(builtin_masker, [json.dumps({"a": f"x\n{text}\n"})])[0]) == {"a": f"x\n{expected}\n"}


@pytest.mark.parametrize("text", NON_PERSONAL_TEXTS)
def test_text_without_personal_data_is_unchanged(masker, text):
    assert masker.mask_text(text) == text


def test_kind_that_is_not_listed_is_unchanged():
    assert build_masker("ip").mask_text("a@example.com 203.0.113.7") == "a@example.com [ip]"


def test_json_numbers_are_masked_with_their_keys_as_labels(masker):
    value = {"pan": 4111111111111111, "mobilePhone": 4155552671, "ssn": "123456789", "created": 4155552671}
    expected = {"pan": "[card]", "mobilePhone": "[phone]", "ssn": "[ssn]", "created": 4155552671}
    assert mask_value(masker, value) == expected
    assert json.loads(mask_value(masker, json.dumps(value))) == expected


def test_masked_keys_remain_distinct(masker):
    assert mask_value(masker, {"a@example.com": 1, "b@example.com": 2}) == {"[email]": 1, "[email] (2)": 2}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r'{"to": "ana\u0040example.com"}', '{"to": "[email]"}'),
        (r'{"to": "\ud83d \u0061na@example.com"}', '{"to": "\ufffd [email]"}'),
        (r'{"cut": "é\u00e9\nana\u0040example.com\nEMP\u002d123456', r'{"cut": "é\u00e9\n[email]\n[employee]'),
        (r"Result: {'a': 'x\\n4111111111111111\t'}", r"Result: {'a': 'x\\n[card]\t'}"),
    ],
)
def test_escapes_do_not_hide_a_match(masker, text, expected):
    assert mask_value(masker, text) == expected


def test_match_is_found_at_any_nesting_depth(masker):
    text = "line\nana@example.com"
    for _ in range(12):
        text = json.dumps([text])
    text = masker.mask_json(text)
    for _ in range(12):
        [text] = json.loads(text)
    assert text == "line\n[email]"


@pytest.mark.parametrize(
    ("pattern", "value", "expected"),
    [
        (r"^\d{6}$", ["123456", "a 123456", 123456], ["[redacted]", "a 123456", "[redacted]"]),
        (r"\A[$^]\d+\$\z", ["$1$", "^2$", "x$3$"], ["[redacted]", "[redacted]", "x$3$"]),
        (r"PIN\s.*", ["PIN\t12", "next"], ["[redacted]", "next"]),
        (r"CORP\\\w+", [r"CORP\tom"], ["[redacted]"]),
        (r"(?i)müller", ["MÜLLER"], ["[redacted]"]),
        (r"\d{6}", {"input_tokens": 123456, "span_id": "1" * 16}, {"input_tokens": 123456, "span_id": "1" * 16}),
    ],
)
def test_operator_pattern_applies_to_each_decoded_string(pattern, value, expected):
    assert mask_value(build_masker({"pattern": pattern}), value) == expected


def test_match_across_a_search_window_is_masked_completely(masker):
    for offset in range(4 * MAX_MATCH_BYTES - 20, 4 * MAX_MATCH_BYTES + 1):
        assert masker.mask_text(f"{' ' * offset}ana@example.com .").lstrip() == "[email] ."
    assert build_masker({"pattern": "KEY[A-Z]+"}).mask_text(f"KEY{'A' * 100_000}.") == "[redacted]."


def test_pattern_with_exponential_backtracking_terminates():
    text = "z" * 100_000
    assert build_masker({"pattern": "(z+)+!"}).mask_text(text) == text


FRAGMENTS = ["ana@example.com", "4111111111111111", "EMP-123456", "+14155552671", " ", "\n", '"', "\\", "é", ":", "-"]
TEXTS = strategies.lists(strategies.sampled_from(FRAGMENTS), max_size=5).map(" ".join)
JSON_VALUES = strategies.recursive(
    TEXTS | strategies.sampled_from([4111111111111111, -4111111111111111, -1.5e-7, 12, True, None]),
    lambda values: strategies.lists(values, max_size=3) | strategies.dictionaries(TEXTS, values, max_size=3),
    max_leaves=8,
)


def count_leaves(value):
    children = value.values() if isinstance(value, dict) else value
    return sum(map(count_leaves, children)) if isinstance(value, dict | list) else 1


@pytest.fixture(scope="module")
def punctuation_masker():
    return build_masker(*ALL_KINDS, EMPLOYEE_PATTERN, {"pattern": r'[,"-].?|\b_*\B'})


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(JSON_VALUES)
def test_masked_json_has_the_same_structure_and_no_personal_data(masker, punctuation_masker, value):
    for current_masker in (masker, punctuation_masker):
        direct_value, nested_json = mask_value(current_masker, [value, json.dumps([value])])
        assert count_leaves(direct_value) == count_leaves(json.loads(nested_json)) == count_leaves(value)
        assert not re.search("example|4111|123456|4155", f"{direct_value} {nested_json}")


@requires_shared_data
def test_real_conversations_lose_their_emails_and_nothing_else(builtin_masker):
    lines = gzip.decompress((SHARED_DIRECTORY / "data/tau2/airline-conversations.jsonl.gz").read_bytes()).splitlines()
    for line in lines[::5]:
        document = json.dumps(json.loads(line), ensure_ascii=False)
        assert builtin_masker.mask_json(document) == re.sub(r"[\w.]{1,40}@example\.com", "[email]", document)


@pytest.mark.parametrize(
    ("rule", "expected_message"),
    [
        ("emails", "unknown kind 'emails'. Did you mean 'email'?"),
        ({"pattern": "(a"}, "not a valid RE2 regular expression: missing \\)"),
        ({"pattern": "(?<=a)b"}, "no lookarounds"),
        ({"pattern": r"\d*"}, "matches the empty string"),
        ({"pattern": "\bEMP"}, "Use single quotes"),
        ({"pattern": "[a-z]+"}, "field name in every span"),
        ({"regex": "EMP"}, "regex"),
        ({"pattern": "EMP", "name": 'a"b'}, "name"),
    ],
)
def test_invalid_rule_is_a_config_error_with_its_location(rule, expected_message):
    with pytest.raises(InputError, match=expected_message) as error:
        validate_model(ContentConfig, {"redact": ["card", rule]}, "tracelane.yaml")
    assert "redact[1]" in str(error.value)


@pytest.mark.parametrize(("value", "expected"), [(None, []), ("email", ["email"]), ("email, ip", ["email", "ip"])])
def test_redact_without_a_list_is_accepted(value, expected):
    assert ContentConfig(redact=value).redact == expected


def test_documented_settings_are_valid_and_mask_as_described():
    configs = [GatewayConfig.model_validate(yaml.safe_load(code)) for code in read_code("yaml", "privacy")]
    assert Masker(configs[1].redact).mask_text("EMP-123456 ana@example.com") == "[employee_id] [email]"


def test_value_under_an_id_key_is_masked_unless_it_is_an_id(masker):
    assert mask_value(masker, {"trace_id": "ana@example.com"}) == {"trace_id": "[email]"}


@pytest.fixture
def low_work_limits(monkeypatch):
    monkeypatch.setattr(masking, "_MAX_STRING_STEPS", 100)
    monkeypatch.setattr(masking, "_MAX_DOCUMENT_STEPS", 200)
    monkeypatch.setattr(masking, "_MAX_BATCH_STEPS", 300)


@pytest.mark.parametrize("candidate", ["1.2.3.4.", "+1 4 1 5 5 5 5 2 6 7 1 9 9, ", "EMP-123456 ", "\\n" * 20])
def test_string_over_the_work_limit_is_omitted_alone(masker, low_work_limits, candidate):
    text = f"{candidate * 200} ana@example.com"
    assert masker.mask_text(text) == OMITTED_TEXT
    assert mask_value(masker, [text, "ana@example.com"]) == [OMITTED_TEXT, "[email]"]


def test_document_over_the_work_limit_retains_its_small_members(masker, low_work_limits):
    emails = [f"ana{number}@example.com" for number in range(200)]
    document = {"list": emails, "text": " ".join(emails), "user": emails[0], "tokens": 5} | dict.fromkeys(emails, 1)
    expected = {"list": [], "text": OMITTED_TEXT, "user": "[email]", "tokens": 5, "[email]": 1, OMITTED_TEXT: 1}
    assert mask_value(masker, document) == expected | {OMISSION_ATTRIBUTE: True}


def test_documents_of_a_batch_share_a_work_limit(masker, low_work_limits):
    batch_masker = masker.copy_for_batch()
    document = {"to": ["ana@example.com"] * 40}
    results = [mask_value(batch_masker, document) for _ in range(4)]
    assert results[0] == mask_value(masker, document) == {"to": ["[email]"] * 40}
    assert results[-1] == {"to": [], OMISSION_ATTRIBUTE: True}
