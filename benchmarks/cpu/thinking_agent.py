"""A task for the OpenAI Agents SDK, in which one tool's result is the next one's argument.

Thinking is off, because on two cores a thought before each step takes minutes. The model then
makes an id up unless it is told where to begin.
"""

import sys

from agents import Agent, ModelSettings, Runner, function_tool, set_tracing_disabled

cancelled = []


@function_tool
def find_order(customer: str) -> str:
    """Gives the id of a customer's open order."""
    print(f"find_order({customer!r})", flush=True)
    return "K-4821" if "ada" in customer.lower() else "There is no such customer."


@function_tool
def cancel_order(order_id: str) -> str:
    """Cancels an order."""
    print(f"cancel_order({order_id!r})", flush=True)
    cancelled.append(order_id)
    return "Cancelled. The refund is 35 euros." if order_id == "K-4821" else "No such order."


set_tracing_disabled(True)
agent = Agent(
    name="Clerk",
    instructions="Call one tool at a time. Be brief.",
    model=sys.argv[1],
    model_settings=ModelSettings(
        temperature=0, max_tokens=100, reasoning={"effort": "none"}, parallel_tool_calls=False
    ),
    tools=[find_order, cancel_order],
)
task = "Use find_order for the customer Ada. Then cancel that order, and tell me the refund."
answer = Runner.run_sync(agent, task).final_output
print(answer, flush=True)
sys.exit(not ("K-4821" in cancelled and "35" in answer))
