"""The built-in kinds of personal data. For each, a regular expression finds candidates and a function validates them.

The expressions have no anchors or word boundaries, so they also find every candidate in JSON-encoded text.
"""

import ipaddress
import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import phonenumbers
from stdnum import luhn
from stdnum.us import itin, ssn

from tracelane.providers.content_config import PersonalDataKind

MAX_LABEL_BYTES = 64
"""How far before a candidate its label, such as `phone:` or a JSON key, can start."""

# Scripts without spaces between words are excluded, because the whole sentence would be masked.
_LETTER = r"\p{Latin}\p{Greek}\p{Cyrillic}"
_EMAIL = rf"[{_LETTER}\d_][{_LETTER}\d_.%+'-]*(?:@|%40)(?:[{_LETTER}\d-]+\.)+[{_LETTER}]{{2,}}"
_SEPARATOR = r"[ .\x{a0}\x{2009}\x{202f}\x{2010}-\x{2013}-]"
_CARD = (
    rf"\d{{4}}(?:{_SEPARATOR}\d{{4}}){{3}}(?:{_SEPARATOR}\d{{3}})?"
    rf"|\d{{4}}{_SEPARATOR}\d{{6}}{_SEPARATOR}\d{{4,5}}|[2-6]\d{{12,18}}"
)
_PHONE_DIGITS = rf"\d(?:\)?{_SEPARATOR}?\(?\d){{6,16}}"
_NORTH_AMERICAN_PHONE = rf"(?:1{_SEPARATOR})?(?:\([2-9]\d\d\) ?|[2-9]\d\d{_SEPARATOR})\d{{3}}{_SEPARATOR}\d{{4}}"
_HEX_GROUP = "[0-9a-f]{1,4}"
# Global, unique local and link-local addresses. Others would match code such as `face::add` and `items[2000::2]`.
_IPV6 = rf"(?i:(?:[23][0-9a-f]{{3}}:{_HEX_GROUP}|f[cd][0-9a-f]{{2}}|fe80)(?:::?{_HEX_GROUP}){{1,7}}(?:::)?)"
_LABEL_SUFFIX = r"""(?:\\*[\s"':=#*_.\[-]|\\+[nrt]|numbers?|num|no|nr|is|at|on){0,12}"""
_PHONE_LABEL = r"phones?|mobile|cell|tel|fax|whatsapp|msisdn|(?:call|text|reach) (?:me|us|him|her|them)"

_CARD_ISSUER = re.compile(
    r"4(\d{12}|\d{15}|\d{18})"  # Visa
    r"|(5[0-8]|2[2-7])\d{14}"  # Mastercard, Maestro, Mir
    r"|3[47]\d{13}"  # American Express
    r"|3[0689]\d{12}|35\d{14,17}"  # Diners Club, JCB
    r"|6\d{15,18}"  # Discover, UnionPay, RuPay, Maestro
)
_CONTINUES_BEFORE = re.compile(rb"(?<=[\w$])|(?<=\d\.)|(?<=[0-9A-Z]-)|(?<=\d[a-f]-)")
_CONTINUES_AFTER = re.compile(rb"\w|\.(?!0\b)\d|-[0-9A-Fa-f]{2}")
_ALLOWED_AFTER_PHONE = re.compile(rb"(?:x|ext)\.?\d")
_ORDER_LABEL = re.compile(
    rb"""(?:order|invoice|tracking|ticket|serial|sku|imei|isbn)(?:[ "'\\:=#*_-]|number|no\.?|is|id){0,8}$""",
    re.IGNORECASE,
)
_ID_LABEL = re.compile(rb"""(?:(?<![A-Za-z])(?<!card_)(?:id|ID)|(?<![Cc]ard)Id)[ "'\\:=]{0,8}$""")
_VERSION_LABEL = re.compile(
    rb"""(?i:version|build|release|firmware|section)(?:[\s"'\\:=]|is){0,6}$|[=~<>]=$|[A-Z][A-Za-z]+/$"""
)
_DEVICE_LABEL = re.compile(rb"(?:(?<![a-z])i|head|ear|micro|smart)phones?\W*$|(?:ho|in|mo)tel\W*$", re.IGNORECASE)
_NOT_A_MAILBOX = re.compile(rb"^git@|@\d+\.\d+\.|\.(?:png|jpe?g|gif|svg|webp|js|css|json)$")
_DATE_OR_DECIMAL = re.compile(rb"\+?(?:\d{4}-\d\d-\d\d(?![\d-])|\d+\.\d{1,2}$)")
_DIGIT_GROUP = re.compile(rb"\d+")
_PHONE_PREFIX = re.compile(rb"(?:\D*\d){6}")
_STEPS_PER_PHONE_LOOKUP = 6


class Recognizer(NamedTuple):
    pattern: str
    """An RE2 expression. If it has a group, the group is the candidate and the rest is its label."""
    validate: Callable[[bytes, int, int], int | None]
    """Takes a text and a candidate's start and end. Returns the end of the personal data, or None if it is not any."""
    count_steps: Callable[[bytes, int, int], int] = lambda _text, _start, _end: 1
    """Takes the same. Returns the cost of `validate`, in the steps of a `WorkBudget`."""


def _build_labeled_pattern(label: str, candidate: str) -> str:
    return f"(?i:(?:{label}){_LABEL_SUFFIX})({candidate})"


def _validate_email(text: bytes, start: int, end: int) -> int | None:
    return None if _NOT_A_MAILBOX.search(text[start:end]) else end


def _validate_card(text: bytes, start: int, end: int) -> int | None:
    if _CONTINUES_BEFORE.match(text, start):
        return None
    # One in ten arbitrary numbers has a valid checksum.
    if text[start:end].isdigit() and (_has_label(_ORDER_LABEL, text, start) or _has_label(_ID_LABEL, text, start)):
        return None
    # A final group of three digits is either part of the number or its security code.
    for number_end in _list_group_ends(text, start, end)[:2]:
        digits = _extract_digits(text[start:number_end])
        if _CARD_ISSUER.fullmatch(digits) and not _CONTINUES_AFTER.match(text, number_end) and luhn.is_valid(digits):
            return number_end
    return None


def _validate_international_phone(text: bytes, start: int, end: int) -> int | None:
    if text[start - 1 : start].isdigit() or _DATE_OR_DECIMAL.match(text[start:end]):
        return None
    # Another number may follow the phone number. An unassigned number of a possible length is masked too.
    group_ends = [group_end for group_end in _list_phone_ends(text, start, end) if _is_phone_end(text, group_end)]
    for must_be_assigned in (True, False):
        for group_end in group_ends:
            if _is_phone_number(_extract_digits(text[start:group_end]), must_be_assigned):
                return group_end
    return None


def _count_phone_steps(text: bytes, start: int, end: int) -> int:
    return _STEPS_PER_PHONE_LOOKUP * len(_list_phone_ends(text, start, end))


def _list_phone_ends(text: bytes, start: int, end: int) -> list[int]:
    """Return the end of each group of digits that has enough digits before it for a phone number, last first."""
    prefix = _PHONE_PREFIX.match(text, start, end)
    return _list_group_ends(text, prefix.end() if prefix else start, end)


def _validate_north_american_phone(text: bytes, start: int, end: int) -> int | None:
    if _CONTINUES_BEFORE.match(text, start) or _has_label(_ORDER_LABEL, text, start):
        return None
    return end if _is_phone_end(text, end) else None


def _validate_labeled_phone(text: bytes, start: int, end: int) -> int | None:
    if _has_label(_DEVICE_LABEL, text, start) or _DATE_OR_DECIMAL.match(text[start:end]):
        return None
    return end if _is_phone_end(text, end) else None


def _validate_labeled_number(text: bytes, start: int, end: int) -> int | None:
    return None if text[end : end + 1].isalnum() else end


def _validate_ssn(text: bytes, start: int, end: int) -> int | None:
    if not _is_delimited(text, start, end) or _has_label(_ORDER_LABEL, text, start):
        return None
    digits = _extract_digits(text[start:end])
    return end if ssn.is_valid(digits) or itin.is_valid(digits) else None


def _validate_ip(text: bytes, start: int, end: int) -> int | None:
    is_in_word = text[start - 1 : start].isalnum() or text[end : end + 1].isalnum()
    is_in_number = re.match(rb"\d\.", text[max(start - 2, 0) : start]) or re.match(rb"\.\d", text[end : end + 2])
    if is_in_word or is_in_number or _has_label(_VERSION_LABEL, text, start):
        return None
    try:
        address = ipaddress.ip_address(text[start:end].decode())
    except ValueError:
        return None
    return None if address.is_loopback or address.is_unspecified else end


@lru_cache(maxsize=4096)  # a conversation repeats its history in every call
def _is_phone_number(digits: str, must_be_assigned: bool) -> bool:
    try:
        number = phonenumbers.parse(f"+{digits}")
    except phonenumbers.NumberParseException:
        return False
    if must_be_assigned:
        return phonenumbers.is_valid_number(number)
    is_possible = phonenumbers.is_possible_number_with_reason(number) == phonenumbers.ValidationResult.IS_POSSIBLE
    return is_possible and len(digits) >= 10


def _is_phone_end(text: bytes, end: int) -> bool:
    return not _CONTINUES_AFTER.match(text, end) or bool(_ALLOWED_AFTER_PHONE.match(text, end))


def _is_delimited(text: bytes, start: int, end: int) -> bool:
    return not _CONTINUES_BEFORE.match(text, start) and not _CONTINUES_AFTER.match(text, end)


def _has_label(label: re.Pattern[bytes], text: bytes, start: int) -> bool:
    return bool(label.search(text, max(start - 24, 0), start))


def _list_group_ends(text: bytes, start: int, end: int) -> list[int]:
    """Return the end of each group of digits in `text[start:end]`, last first."""
    return [group.end() for group in _DIGIT_GROUP.finditer(text, start, end)][::-1]


def _extract_digits(text: bytes) -> str:
    return b"".join(_DIGIT_GROUP.findall(text)).decode()


RECOGNIZERS: dict[PersonalDataKind, list[Recognizer]] = {
    "email": [Recognizer(_EMAIL, _validate_email)],
    "card": [
        Recognizer(_CARD, _validate_card),
        # After a label, a mistyped number is masked although its checksum is wrong.
        Recognizer(
            _build_labeled_pattern("card|visa|amex", rf"\d(?:{_SEPARATOR}?\d){{14,15}}"), _validate_labeled_number
        ),
    ],
    "phone": [
        Recognizer(rf"\+{_PHONE_DIGITS}", _validate_international_phone, _count_phone_steps),
        Recognizer(_NORTH_AMERICAN_PHONE, _validate_north_american_phone),
        Recognizer(_build_labeled_pattern(_PHONE_LABEL, rf"\(?\+?{_PHONE_DIGITS}"), _validate_labeled_phone),
    ],
    "ssn": [
        Recognizer(r"\d{3}-\d\d-\d{4}", _validate_ssn),
        Recognizer(
            _build_labeled_pattern("ssn|social.?security", rf"\d{{3}}{_SEPARATOR}?\d\d{_SEPARATOR}?\d{{4}}"),
            _validate_labeled_number,
        ),
    ],
    "ip": [Recognizer(r"\d{1,3}(?:\.\d{1,3}){3}", _validate_ip), Recognizer(_IPV6, _validate_ip)],
}
