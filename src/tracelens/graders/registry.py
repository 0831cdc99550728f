"""The one registry of grader types. Config files and gateway suites both build their graders here."""

from collections.abc import Mapping
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, Literal

from pydantic import ConfigDict

from tracelens.core.descriptions import hash_description, parse_description, validate_constructor_arguments
from tracelens.core.grader import CompositeGrader, EvalPolicy, Grader, GraderConfig
from tracelens.core.record import Record
from tracelens.support.errors import InputError
from tracelens.support.imports import import_object
from tracelens.support.validation import validate_model

if TYPE_CHECKING:
    from tracelens.llm.client import ClientPool, Transport

# Import paths within this package, so that a run imports only the graders that it uses.
_CLASS_PATH_BY_TYPE = {
    "exact_match": "exact.ExactMatchGrader",
    "contains": "text.ContainsGrader",
    "starts_with": "text.StartsWithGrader",
    "numeric": "numeric.NumericGrader",
    "similarity": "similarity.SimilarityGrader",
    "regex": "text.RegexMatchGrader",
    "length": "bounds.LengthGrader",
    "metadata_limit": "bounds.MetadataLimitGrader",
    "json_schema": "structure.JsonSchemaGrader",
    "structured_output": "structure.StructuredOutputGrader",
    "constraints": "structure.ConstraintGrader",
    "latency": "budgets.LatencyGrader",
    "token_budget": "budgets.TokenBudgetGrader",
    "cost": "budgets.CostGrader",
    "tool_calls": "tools.ToolCallGrader",
    "trace_consistency": "tools.TraceConsistencyGrader",
    "event_chain": "event_chain.EventChainVerifier",
    "judge": "rubric.RubricJudge",
    "faithfulness": "ready_judges.FaithfulnessJudge",
    "answer_relevance": "ready_judges.AnswerRelevanceJudge",
    "goal_completion": "ready_judges.GoalCompletionJudge",
}
GRADER_TYPES = (*_CLASS_PATH_BY_TYPE, "composite", "contract")
JUDGE_TYPES = ("judge", "faithfulness", "answer_relevance", "goal_completion")
MODEL_GRADER_TYPES = (*JUDGE_TYPES, "similarity")
_CONNECTION_KEYS = ("base_url", "api_key_env", "timeout", "max_retries")


class _CommonFields(Record):
    model_config = ConfigDict(extra="allow")

    id: str | None = None
    policy: EvalPolicy | None = None
    config: GraderConfig | None = None
    negate: bool = False
    scope: Literal["output", "conversation"] | None = None


class _CompositeFields(Record):
    graders: list[dict[str, Any]]
    min_pass_ratio: float | None = None


class GraderContext:
    """The `judge` section, and the clients that a run's graders share. A gateway eval supplies the transports."""

    def __init__(
        self,
        judge: Mapping[str, Any] | None = None,
        chat_transport: Transport | None = None,
        embedding_transport: Transport | None = None,
    ) -> None:
        self._judge = dict(judge or {})
        self._chat_transport = chat_transport
        self._embedding_transport = embedding_transport
        self.is_gateway = chat_transport is not None
        if self._judge:
            from tracelens.llm.client import ChatConfig

            validate_model(ChatConfig, {"model": "optional"} | self._judge, "the `judge` section")

    @cached_property
    def clients(self) -> ClientPool:
        from tracelens.llm.client import ClientPool  # imports the codecs

        return ClientPool(self._chat_transport, self._embedding_transport)

    def wrap_grader(self, grader: Grader) -> Grader:
        """Return the grader to use for `grader`, which has no members. A subclass can add limits this way."""
        return grader

    def get_defaults(self, type_name: str, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings that a grader inherits: none if it names another server, which must not get the key."""
        provider = self._judge.get("provider", "openai")
        base_url = self._judge.get("base_url")
        if fields.get("base_url", base_url) != base_url:
            return {}
        if type_name in JUDGE_TYPES and fields.get("provider", provider) == provider:
            return self._judge
        if type_name == "similarity" and provider == "openai":
            return {key: value for key, value in self._judge.items() if key in _CONNECTION_KEYS}
        return {}


def build_described_graders(
    description: Mapping[str, Any], source_location: str, context: GraderContext | None = None
) -> list[Grader]:
    """Build the grader that `description` defines, or the several graders of a contract.

    Errors start with `source_location`.
    """
    type_name, fields = parse_description(description, GRADER_TYPES, source_location)
    context = context or GraderContext()
    if type_name in MODEL_GRADER_TYPES:
        fields = context.get_defaults(type_name, fields) | fields
    if type_name in JUDGE_TYPES and "model" not in fields:
        raise InputError(f"{source_location}: the judge needs a model. Set `model` here, or in the `judge` section.")
    version = hash_description(type_name, fields)
    if type_name == "contract":
        return list(map(context.wrap_grader, _build_contract_graders(fields, version, source_location)))

    common = validate_model(_CommonFields, fields, source_location)
    grader_id = common.id or type_name
    type_fields = dict(common.model_extra or {})
    config = common.config
    if common.policy and config and "policy" in config.model_fields_set and config.policy != common.policy:
        raise InputError(f"{source_location}: policy is {common.policy}, but config.policy is {config.policy}.")
    if common.policy:
        config = (config or GraderConfig()).model_copy(update={"policy": common.policy})

    grader: Grader
    if type_name == "composite":
        composite = validate_model(_CompositeFields, type_fields, source_location)
        members = _build_members(composite.graders, source_location, context)
        grader = CompositeGrader(grader_id, members, config, min_pass_ratio=composite.min_pass_ratio)
    else:
        grader_class = _import_grader_class(type_name)
        arguments = validate_constructor_arguments(grader_class, type_fields, source_location)
        if type_name in MODEL_GRADER_TYPES:
            arguments["clients"] = context.clients
        grader = context.wrap_grader(grader_class(grader_id, **arguments, config=config))
    grader = _apply_modifiers(grader, common)
    grader.provenance_version = version
    return [grader]


def _apply_modifiers(grader: Grader, common: _CommonFields) -> Grader:
    if common.negate:
        from tracelens.graders.negation import NegatedGrader

        grader = NegatedGrader(grader)
    if common.scope:
        from tracelens.graders.turns import ConversationTextGrader, LastOutputGrader

        grader = ConversationTextGrader(grader) if common.scope == "conversation" else LastOutputGrader(grader)
    return grader


@cache
def _import_grader_class(type_name: str) -> Any:
    return import_object(f"tracelens.graders.{_CLASS_PATH_BY_TYPE[type_name]}")


def _build_contract_graders(fields: dict[str, Any], version: str, source_location: str) -> list[Grader]:
    from tracelens.graders.contract import BehaviorContract

    defaults = {"contract_id": fields.pop("id", "contract"), "version": version}
    contract = validate_model(BehaviorContract, defaults | fields, source_location)
    return [grader for grader, _ in contract.to_graders()]


def _build_members(
    descriptions: list[dict[str, Any]], source_location: str, context: GraderContext
) -> list[tuple[Grader, float]]:
    """Return a composite's member graders with their weights."""
    members = []
    for index, description in enumerate(descriptions):
        member_location = f"{source_location}.graders[{index}]"
        member_fields = dict(description)
        weight = validate_model(GraderConfig, {"weight": member_fields.pop("weight", 1)}, member_location).weight
        graders = build_described_graders(member_fields, member_location, context)
        members += [(grader, weight) for grader in graders]
    return members
