"""One agent as another's tool. Each call runs on a fresh fork, out of the caller's budget."""

from espy import Agent, Budget, default_model

model = default_model()
poet = Agent("You write two-line poems, and nothing else.", model, name="poet")
host = Agent(
    "You are a helpful assistant. Use the poet for any poem.",
    model,
    tools=[poet.as_tool(description="Have a poet write a short poem.", return_direct=True)],
    budget=Budget(requests=8),
    verbose=True,
)
print(host.ask_sync("I need a poem about autumn."))
print(f"{host.usage.requests} requests in all, {poet.usage.requests} of them the poet's")
