"""A declarative set of requirements for an agent, which expands to built-in graders."""

from typing import Any

from pydantic import Field

from tracelens.core.grader import EvalPolicy, Grader, GraderConfig
from tracelens.core.record import Record
from tracelens.graders.budgets import LatencyGrader, TokenBudgetGrader
from tracelens.graders.structure import ConstraintGrader, JsonSchemaGrader, StructuredOutputGrader
from tracelens.graders.text import ContainsGrader
from tracelens.graders.tools import ToolCallGrader
from tracelens.support.errors import InputError


class BehaviorContract(Record):
    contract_id: str
    version: str
    output_schema: dict[str, Any] | None = None
    output_model: str | None = None
    tools_allowed: list[str] = Field(default_factory=list)
    tools_required: list[str] = Field(default_factory=list)
    max_tokens: int | None = None
    max_latency_ms: float | None = None
    must_include: list[str] = Field(default_factory=list)
    must_not_include: list[str] = Field(default_factory=list)
    custom_constraints: list[dict[str, Any]] = Field(default_factory=list)
    policy: EvalPolicy | None = None
    """The policy of every grader of the contract."""
    allow_no_steps: bool = False

    def to_graders(self) -> list[tuple[Grader, EvalPolicy]]:
        """Return one grader, with its policy, for each requirement that is set."""
        prefix = self.contract_id
        graders: list[Grader] = []
        if self.output_schema is not None:
            graders.append(JsonSchemaGrader(f"{prefix}.json_schema", schema=self.output_schema))
        if self.output_model is not None:
            graders.append(StructuredOutputGrader(f"{prefix}.structured_output", model_path=self.output_model))
        if self.tools_allowed or self.tools_required:
            allowed_tools = self.tools_allowed + self.tools_required if self.tools_allowed else None
            graders.append(
                ToolCallGrader(
                    f"{prefix}.tool_call", self.tools_required, allowed_tools, allow_no_steps=self.allow_no_steps
                )
            )
        graders += self._build_budget_graders()
        if self.must_include or self.must_not_include:
            graders.append(
                ContainsGrader(f"{prefix}.contains", required=self.must_include, forbidden=self.must_not_include)
            )
        if self.custom_constraints:
            graders.append(ConstraintGrader(f"{prefix}.constraint", constraints=self.custom_constraints))
        if not graders:
            raise InputError(f"The contract {prefix!r} would pass everything. Set a requirement, such as must_include.")
        for grader in graders:
            grader.provenance_version = self.version
            if self.policy is not None:
                grader.config = GraderConfig(policy=self.policy)
        return [(grader, grader.policy) for grader in graders]

    def _build_budget_graders(self) -> list[LatencyGrader | TokenBudgetGrader]:
        graders: list[LatencyGrader | TokenBudgetGrader] = []
        if self.max_latency_ms is not None:
            graders.append(LatencyGrader(f"{self.contract_id}.latency", self.max_latency_ms))
        if self.max_tokens is not None:
            grader_id = f"{self.contract_id}.token_budget"
            graders.append(TokenBudgetGrader(grader_id, self.max_tokens, allow_no_steps=self.allow_no_steps))
        return graders
