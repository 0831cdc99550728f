"""An agent that uses the official OpenAI client. The instrumentor's spans become the steps of its transcripts.

    pip install openai openinference-instrumentation-openai opentelemetry-sdk

Set OPENAI_API_KEY. For an OpenAI-compatible server, also set OPENAI_BASE_URL; the key can then be a placeholder.
"""

from openai import AsyncOpenAI
from openinference.instrumentation.openai import OpenAIInstrumentor

OpenAIInstrumentor().instrument()
client = AsyncOpenAI()


async def answer_question(input_data):
    """Return the model's answer for a task. `input_data["value"]` is the `input` column of tasks.csv."""
    messages = [{"role": "user", "content": f"{input_data['value']} Answer in one short sentence."}]
    response = await client.chat.completions.create(model="gpt-4o-mini", messages=messages, max_tokens=40)
    return response.choices[0].message.content
