"""The configuration that determines an agent's behavior, and its fingerprint."""

from datetime import datetime
from typing import Any, ClassVar, Self

from pydantic import Field, computed_field, model_validator

from tracelens.core.record import Record, canonical_json, compute_sha256


class _SpecSection(Record):
    _unhashed_fields: ClassVar[tuple[str, ...]] = ()

    def to_hash_dict(self) -> dict[str, Any]:
        return {name: value for name, value in self if name not in self._unhashed_fields}


class ModelConfig(_SpecSection):
    provider: str
    model_id: str
    model_version: str | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    max_tokens: int | None = None
    seed: int | None = None
    stop_sequences: list[str] | None = None
    extra_params: dict[str, Any] = Field(default_factory=dict)

    def to_hash_dict(self) -> dict[str, Any]:
        stop_sequences = sorted(self.stop_sequences) if self.stop_sequences else None
        return super().to_hash_dict() | {"stop_sequences": stop_sequences}


class PromptSpec(_SpecSection):
    _unhashed_fields = ("system_prompt", "prompt_template")

    system_prompt_hash: str | None = None
    prompt_template_hash: str | None = None
    prompt_version: str | None = None
    system_prompt: str | None = None
    prompt_template: str | None = None

    @classmethod
    def from_prompts(
        cls,
        system_prompt: str | None = None,
        prompt_template: str | None = None,
        prompt_version: str | None = None,
        store_full_prompts: bool = False,
    ) -> Self:
        return cls(
            system_prompt_hash=compute_sha256(system_prompt) if system_prompt else None,
            prompt_template_hash=compute_sha256(prompt_template) if prompt_template else None,
            prompt_version=prompt_version,
            system_prompt=system_prompt if store_full_prompts else None,
            prompt_template=prompt_template if store_full_prompts else None,
        )


class ToolSpec(_SpecSection):
    name: str
    version: str | None = None
    description_hash: str | None = None
    schema_hash: str | None = None


class AgentSpec(_SpecSection):
    agent_name: str
    agent_version: str | None = None
    agent_graph_hash: str | None = None
    config_hash: str | None = None


class EnvironmentSpec(_SpecSection):
    _unhashed_fields = ("git_branch", "python_version")

    git_commit: str | None = None
    git_branch: str | None = None
    build_id: str | None = None
    runner_version: str | None = None
    framework_version: str | None = None
    python_version: str | None = None


class InfraConfig(_SpecSection):
    _unhashed_fields = ("hostname", "container_id", "wall_clock_start_utc")

    cpu_guaranteed: float | None = None
    cpu_hard_limit: float | None = None
    memory_guaranteed_mb: int | None = None
    memory_hard_limit_mb: int | None = None
    time_budget_seconds: float | None = None
    concurrency_level: int | None = None
    runtime_platform: str | None = None
    sandbox_provider: str | None = None
    harness_version: str | None = None
    hostname: str | None = None
    container_id: str | None = None
    wall_clock_start_utc: datetime | None = None


class DecisionSpec(Record):
    model: ModelConfig | None = None
    prompts: PromptSpec | None = None
    tools: list[ToolSpec] = Field(default_factory=list)
    agent: AgentSpec | None = None
    environment: EnvironmentSpec | None = None
    infra: InfraConfig | None = None
    global_seed: int | None = None
    extra: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _ignore_saved_fingerprints(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if name not in cls.model_computed_fields}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def fingerprint(self) -> str:
        # Every trial of a run serializes the same spec, and computing this key is far cheaper than the hash.
        cache_key = self.model_dump_json(exclude_computed_fields=True, fallback=str)
        fingerprint = _fingerprint_cache.get(cache_key)
        if fingerprint is None:
            fingerprint = compute_sha256(canonical_json(self._get_hashed_fields()))
            _fingerprint_cache.clear()
            _fingerprint_cache[cache_key] = fingerprint
        return fingerprint

    @computed_field  # type: ignore[prop-decorator]
    @property
    def fingerprint_short(self) -> str:
        return self.fingerprint[:12]

    def diff(self, other: DecisionSpec) -> dict[str, tuple[Any, Any]]:
        """Return the hashed sections that differ, each as `(value in self, value in other)`."""
        return _diff_fields(self._get_hashed_fields(), other._get_hashed_fields())

    def infra_diff(self, other: DecisionSpec) -> dict[str, tuple[Any, Any]]:
        """Return the hashed fields of `infra` that differ, each as `(value in self, value in other)`."""
        infra = self.infra or InfraConfig()
        other_infra = other.infra or InfraConfig()
        return _diff_fields(infra.to_hash_dict(), other_infra.to_hash_dict())

    def _get_hashed_fields(self) -> dict[str, Any]:
        fields = {name: value.to_hash_dict() if isinstance(value, _SpecSection) else value for name, value in self}
        fields["tools"] = [tool.to_hash_dict() for tool in sorted(self.tools, key=lambda tool: tool.name)]
        if self.infra is None:
            del fields["infra"]
        return fields


_fingerprint_cache: dict[str, str] = {}
"""Has at most one entry: the most recent fingerprint."""


def _diff_fields(left: dict[str, Any], right: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    return {name: (left.get(name), right.get(name)) for name in left | right if left.get(name) != right.get(name)}
