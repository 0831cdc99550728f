from .baselines.manager import BaselineManager as BaselineManager
from .baselines.records import (
    BaselineType as BaselineType,
    MetricBaseline as MetricBaseline,
    PromotionPolicy as PromotionPolicy,
    TaskBaseline as TaskBaseline,
)
from .comparison.compare_runs import RunComparison as RunComparison, Verdict as Verdict, compare_runs as compare_runs
from .core.decision_spec import (
    AgentSpec as AgentSpec,
    DecisionSpec as DecisionSpec,
    EnvironmentSpec as EnvironmentSpec,
    InfraConfig as InfraConfig,
    ModelConfig as ModelConfig,
    PromptSpec as PromptSpec,
    ToolSpec as ToolSpec,
)
from .core.grader import (
    CodeGrader as CodeGrader,
    CompositeGrader as CompositeGrader,
    EvalPolicy as EvalPolicy,
    Grader as Grader,
    GraderConfig as GraderConfig,
    GraderRole as GraderRole,
    GraderType as GraderType,
    LLMGrader as LLMGrader,
)
from .core.infra_errors import DEFAULT_INFRA_EXCEPTION_TYPES as DEFAULT_INFRA_EXCEPTION_TYPES
from .core.metrics import MetricSpec as MetricSpec
from .core.outcome import GradeLevel as GradeLevel, Outcome as Outcome
from .core.provenance import RunProvenance as RunProvenance
from .core.provider import InMemoryProvider as InMemoryProvider, LLMProvider as LLMProvider
from .core.task import (
    EvalSet as EvalSet,
    SimulatedUser as SimulatedUser,
    Task as Task,
    TaskExpectation as TaskExpectation,
    Turn as Turn,
)
from .core.transcript import (
    ConversationEnd as ConversationEnd,
    StepType as StepType,
    StreamingEvent as StreamingEvent,
    StreamingEventType as StreamingEventType,
    ToolCall as ToolCall,
    Transcript as Transcript,
    TranscriptStep as TranscriptStep,
    TranscriptTurn as TranscriptTurn,
)
from .core.trial import InfraError as InfraError, Trial as Trial, TrialBatch as TrialBatch, TrialStatus as TrialStatus
from .execution.adapters import AgentAdapter as AgentAdapter, SimpleAdapter as SimpleAdapter
from .execution.chat_adapter import ChatAdapter as ChatAdapter
from .execution.command_adapter import CommandAdapter as CommandAdapter
from .execution.config import RunnerConfig as RunnerConfig
from .execution.http_adapter import HTTPAPIAdapter as HTTPAPIAdapter
from .execution.runner import EvaluationRunner as EvaluationRunner
from .execution.span_capture import capture_spans as capture_spans
from .gate.detector import RegressionDetector as RegressionDetector, RegressionReport as RegressionReport
from .gate.policy import RegressionSeverity as RegressionSeverity
from .gate.verdict import GateStatus as GateStatus, GateVerdict as GateVerdict, MetricRegression as MetricRegression
from .graders.bounds import LengthGrader as LengthGrader, MetadataLimitGrader as MetadataLimitGrader
from .graders.budgets import (
    CostGrader as CostGrader,
    LatencyGrader as LatencyGrader,
    TokenBudgetGrader as TokenBudgetGrader,
)
from .graders.contract import BehaviorContract as BehaviorContract
from .graders.event_chain import (
    EventChainConfig as EventChainConfig,
    EventChainVerifier as EventChainVerifier,
    EventExpectation as EventExpectation,
    EventMatchType as EventMatchType,
    OrderingMode as OrderingMode,
)
from .graders.exact import ExactMatchGrader as ExactMatchGrader
from .graders.negation import NegatedGrader as NegatedGrader
from .graders.numeric import NumericGrader as NumericGrader
from .graders.ready_judges import (
    AnswerRelevanceJudge as AnswerRelevanceJudge,
    FaithfulnessJudge as FaithfulnessJudge,
    GoalCompletionJudge as GoalCompletionJudge,
)
from .graders.rubric import RubricJudge as RubricJudge
from .graders.similarity import SimilarityGrader as SimilarityGrader
from .graders.structure import (
    ConstraintGrader as ConstraintGrader,
    JsonSchemaGrader as JsonSchemaGrader,
    StructuredOutputGrader as StructuredOutputGrader,
)
from .graders.text import (
    ContainsGrader as ContainsGrader,
    RegexMatchGrader as RegexMatchGrader,
    StartsWithGrader as StartsWithGrader,
)
from .graders.tools import ToolCallGrader as ToolCallGrader, TraceConsistencyGrader as TraceConsistencyGrader
from .llm.client import ChatConfig as ChatConfig, EmbeddingConfig as EmbeddingConfig
from .loaders.base import TaskLoader as TaskLoader
from .loaders.eval_sets import load_eval_set as load_eval_set
from .loaders.json_tasks import JSONTaskLoader as JSONTaskLoader
from .loaders.rows import CSVTaskLoader as CSVTaskLoader, JSONLTaskLoader as JSONLTaskLoader
from .pipeline.api import assert_passed as assert_passed, run_suite as run_suite, run_suite_async as run_suite_async
from .reporting.generator import ReportGenerator as ReportGenerator
from .results.models import ReportData as ReportData, TaskSummary as TaskSummary
from .statistics.intervals import (
    MetricEstimate as MetricEstimate,
    bootstrap_ci as bootstrap_ci,
    estimate_metric as estimate_metric,
)
from .statistics.pass_k import (
    ConsistencyAnalyzer as ConsistencyAnalyzer,
    PassAtKAnalyzer as PassAtKAnalyzer,
    pass_at_k as pass_at_k,
    pass_at_k_estimator as pass_at_k_estimator,
    pass_to_k as pass_to_k,
    pass_to_k_estimator as pass_to_k_estimator,
)
from .storage.checkpoint import CheckpointError as CheckpointError
from .storage.trials_file import read_trials as read_trials
from .support.errors import InputError as InputError
from .support.version import __version__ as __version__
from .transport.config import (
    AuthConfig as AuthConfig,
    AuthScheme as AuthScheme,
    HTTPAdapterConfig as HTTPAdapterConfig,
    RetryConfig as RetryConfig,
)
