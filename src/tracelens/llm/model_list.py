"""The `/models` API. An encoded entry has the fields of both OpenAI's list and Anthropic's."""

from collections.abc import Mapping
from typing import NamedTuple

from tracelens.llm.json_values import JsonObject, as_dict, as_dict_list, as_str, try_parse_json

MODELS_PATH = "/models"


class ModelPage(NamedTuple):
    model_ids: list[str]
    next_cursor: str | None
    """The `after_id` of the next page, or None if this is the last."""


def decode_model_page(raw_body: bytes) -> ModelPage:
    """Return one page of a provider's model list, which is an object with `data` or a bare array."""
    body = try_parse_json(raw_body)
    fields = as_dict(body)
    model_ids = [as_str(model.get("id")) for model in as_dict_list(fields.get("data", body))]
    has_next_page = fields.get("has_more") is True and model_ids
    return ModelPage(model_ids, as_str(fields.get("last_id")) or model_ids[-1] if has_next_page else None)


def encode_model(model_id: str, owner: str) -> JsonObject:
    return {
        "id": model_id,
        "display_name": model_id,
        "owned_by": owner,
        "object": "model",
        "type": "model",
        "created": 0,
        "created_at": "1970-01-01T00:00:00Z",
    }


def encode_model_list(owners_by_model_id: Mapping[str, str]) -> JsonObject:
    models = [encode_model(model_id, owner) for model_id, owner in owners_by_model_id.items()]
    body: JsonObject = {"object": "list", "data": models, "has_more": False}
    if models:
        body["first_id"] = models[0]["id"]
        body["last_id"] = models[-1]["id"]
    return body
