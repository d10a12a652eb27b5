"""The model picks a tool, fills in its arguments, and answers from its result."""

from espy import Agent, ToolEnd, default_model, tool


@tool(repeatable=True)
def financial_report(company_name: str, revenue: float, expenses: float) -> str:
    """Write a financial report for a company, with its net income.

    Args:
        company_name: The company's name.
        revenue: Its revenue, in dollars.
        expenses: Its expenses, in dollars.
    """
    net = revenue - expenses
    return f"{company_name}: revenue ${revenue:,.0f}, expenses ${expenses:,.0f}, net income ${net:,.0f}."


agent = Agent("You are a helpful assistant.", default_model(), tools=[financial_report])
agent.on(ToolEnd, lambda event: print(f"[{event.call.name}({event.args}) -> {event.result}]"))
print(agent.ask_sync("Write a financial report for TechStack: revenue 10 million, expenses 8 million."))
