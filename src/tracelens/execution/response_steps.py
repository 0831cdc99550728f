"""Records a chat model's response as the steps of a transcript."""

from tracelens.core.transcript import StepType, ToolCall, Transcript, TranscriptStep
from tracelens.llm.messages import ChatResponse


def add_response_steps(
    transcript: Transcript,
    response: ChatResponse,
    model: str,
    provider: str | None = None,
    cost_usd: float | None = None,
) -> None:
    """Add a step for the model call, and one for each tool call that `response` requests."""
    input_tokens, output_tokens = response.reported_tokens
    message = response.choices[0].message
    is_complete = response.is_complete or response.finish_reason == "tool_use"  # Anthropic's pause for a result
    model_step = TranscriptStep(
        step_type=StepType.LLM_CALL,
        content=message.text or message.refusal,
        model=model,
        tokens_in=input_tokens,
        tokens_out=output_tokens,
        provider=provider,
        response_model=response.model if response.model != model else None,
        cost_usd=cost_usd,
        error=None if is_complete else f"the response is incomplete ({response.finish_reason})",
    )
    if usage := response.usage:
        model_step.usage = usage
        model_step.cache_read_tokens = usage.cache_read_tokens
        model_step.cache_write_tokens = usage.cache_write_tokens
        model_step.service_tier = usage.tier
    transcript.add_step(model_step)
    for call in message.tool_calls:
        arguments = call.arguments or {}
        tool_call = ToolCall(
            tool_name=str(call.name), arguments=arguments if isinstance(arguments, dict) else {"input": arguments}
        )
        transcript.add_step(TranscriptStep(step_type=StepType.TOOL_CALL, tool_call=tool_call))
