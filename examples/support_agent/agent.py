"""A shop's support agent on Pydantic AI. It imports nothing from Traceward: its spans become the steps of a trial.

pip install "pydantic-ai-slim[openai]"
"""

from pydantic_ai import Agent

ORDERS = {
    "A100": {"item": "headphones", "status": "delivered", "total_usd": 42.5},
    "B200": {"item": "desk lamp", "status": "processing", "total_usd": 19.99},
}
INSTRUCTIONS = """\
You are the support agent of a shop. Ask for the order's id if you lack it, and look the order up before you act.
Refund a delivered order in full, with the amount in dollars. Confirm the amount that the tool returns.
Before you cancel an order, offer a voucher for keeping it."""

Agent.instrument_all()
agent = Agent("openai-chat:gpt-4o-mini", instructions=INSTRUCTIONS)
histories = {}


@agent.tool_plain
def find_order(order_id: str) -> dict:
    """Return the item, status and total of an order."""
    return ORDERS.get(order_id, {"error": "no such order"})


@agent.tool_plain
def issue_refund(order_id: str, amount: float) -> dict:
    """Refund `amount` for an order."""
    return {"order_id": order_id, "refunded_usd": amount}


@agent.tool_plain
def issue_voucher(order_id: str) -> dict:
    """Give the customer a voucher for keeping an order."""
    return {"order_id": order_id, "voucher_usd": 7.25}


@agent.tool_plain
def cancel_order(order_id: str) -> dict:
    """Cancel an order that has not shipped."""
    return {"order_id": order_id, "status": "cancelled"}


async def answer_customer(request):
    """Answer the last of `request["messages"]`, in the conversation `request["conversation_id"]`."""
    conversation_id = request["conversation_id"]
    result = await agent.run(request["messages"][-1]["content"], message_history=histories.get(conversation_id))
    histories[conversation_id] = result.all_messages()
    return result.output
