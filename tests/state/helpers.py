import itertools

from espy import ToolCall, ToolContext, tool

_ids = itertools.count()


def call(name, /, **args):
    return ToolCall(f"call_{next(_ids)}", name, args)


@tool(repeatable=True, sequential=True)
def note(ctx: ToolContext, task: str) -> str:
    ctx.agent.state["todo"].append(task)
    return "noted"


def results(agent):
    return [message.text for message in agent.messages.filter("tool")]


def offered(request):
    return [each.name for each in request.tools]
