"""Resolves the references with which the Vercel AI SDK, by default, sends back the items of a translated response.

An item is stored encrypted under its id, which is random, and of which the store has only a hash.
"""

from collections.abc import Mapping
from hashlib import sha256
from secrets import token_bytes
from typing import TYPE_CHECKING

import msgspec

from tracelane.errors import GatewayError
from tracelane.proxy.context import ProxyRequest
from tracelane.store.database import Database
from tracelane.store.provider_resources import find_contents
from tracelens.llm.codec import override_fields
from tracelens.llm.json_values import JsonObject, as_dict, as_list
from tracelens.llm.openai_responses_encoder import is_translated_item

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_NONCE_BYTES = 12
_MAX_RESOLVED_BYTES = 32 * 2**20
_REFERENCED_TYPES = ("message", "reasoning")


def encrypt_referable_items(request: ProxyRequest, items_by_id: Mapping[str, JsonObject]) -> dict[str, bytes]:
    """Return, by id, the output items that the client of `request` will send back as references."""
    if "ai-sdk" not in request.headers.get("user-agent", "") or request.body.get("store") is False:
        return {}
    contents = {}
    for item_id, item in items_by_id.items():
        if item.get("type") in _REFERENCED_TYPES and is_translated_item(item):
            # Without the id, which is the key, and would otherwise reach the span of a later request.
            content = msgspec.json.encode({name: value for name, value in item.items() if name != "id"})
            nonce = token_bytes(_NONCE_BYTES)
            contents[item_id] = nonce + _create_cipher(item_id).encrypt(nonce, content, None)
    return contents


async def resolve_item_references(request: ProxyRequest, database: Database) -> ProxyRequest:
    """Return `request` with each reference to a translated item of its tenant replaced by that item."""
    items = as_list(request.body.get("input"))
    ids_by_index = {index: item["id"] for index, item in enumerate(items) if _is_translated_reference(as_dict(item))}
    if not ids_by_index:
        return request
    contents = await database.read(find_contents, list(set(ids_by_index.values())), request.api_key.tenant_id)
    if sum(len(contents.get(item_id, b"")) for item_id in ids_by_index.values()) > _MAX_RESOLVED_BYTES:
        raise GatewayError("body_too_large", "The items to which `input` refers exceed the limit of 32 MiB.")
    resolved_items = list(items)
    for index, item_id in ids_by_index.items():
        if item_id not in contents:
            message = f"The item in input[{index}] is not stored for this tenant, or has expired. Set `store` to false."
            raise GatewayError("resource_not_found", message, details={"param": f"input[{index}].id"})
        nonce, ciphertext = contents[item_id][:_NONCE_BYTES], contents[item_id][_NONCE_BYTES:]
        resolved_items[index] = msgspec.json.decode(_create_cipher(item_id).decrypt(nonce, ciphertext, None))
    overrides = {"input": resolved_items}
    return request._replace(body=request.body | overrides, raw_body=override_fields(request.raw_body, overrides))


def _is_translated_reference(item: JsonObject) -> bool:
    return item.get("type") == "item_reference" and is_translated_item({"id": item.get("id")})


def _create_cipher(item_id: str) -> AESGCM:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM  # most gateways never need it

    return AESGCM(sha256(f"item key {item_id}".encode()).digest())
