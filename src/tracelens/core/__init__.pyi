from .decision_spec import (
    AgentSpec as AgentSpec,
    DecisionSpec as DecisionSpec,
    EnvironmentSpec as EnvironmentSpec,
    InfraConfig as InfraConfig,
    ModelConfig as ModelConfig,
    PromptSpec as PromptSpec,
    ToolSpec as ToolSpec,
)
from .grader import (
    CodeGrader as CodeGrader,
    CompositeGrader as CompositeGrader,
    EvalPolicy as EvalPolicy,
    Grader as Grader,
    GraderConfig as GraderConfig,
    GraderRole as GraderRole,
    GraderType as GraderType,
    LLMGrader as LLMGrader,
)
from .outcome import GradeLevel as GradeLevel, Outcome as Outcome
from .provenance import RunProvenance as RunProvenance
from .task import EvalSet as EvalSet, Task as Task, TaskExpectation as TaskExpectation
from .transcript import (
    StepType as StepType,
    StreamingEvent as StreamingEvent,
    StreamingEventType as StreamingEventType,
    ToolCall as ToolCall,
    Transcript as Transcript,
    TranscriptStep as TranscriptStep,
)
from .trial import InfraError as InfraError, Trial as Trial, TrialBatch as TrialBatch, TrialStatus as TrialStatus
