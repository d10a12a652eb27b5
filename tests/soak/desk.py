"""One long conversation with state, a sub-agent, handoffs and steers, which must end as if never broken."""

import json
from contextlib import suppress

import espy
from espy import Agent, Event, Message, ModelStart, ToolCall, ToolContext, ToolEnd, tool
from espy.conversations import Conversations
from espy.flows import SelfConsistency
from espy.testing import ScriptedModel

# The calls of each reply, by the prompt that they serve.
STEPS = {
    "Plan it.": [
        [("note", "a"), ("count", "x"), ("note", "b"), ("count", "y")],
        [("helper", "Help."), ("count", "z")],
        [("note", "c"), ("transfer_to_billing", None)],
        [("pay", "bill")],
        [("note", "d")],
    ],
    "Help.": [[("note", "h1")], [("note", "h2"), ("count", "x")]],
    "Check it.": [[("transfer_to_desk", None)], [("note", "e")]],
}
UNBROKEN = {"notes": ["a", "b", "h1", "h2", "c", "d", "e"], "x": 2, "y": 1, "z": 1}
STEERS = {"b": "From the program.", "d": "From a person."}  # Each is sent once that note is made.


class Desk:
    def __init__(self, life):
        self.life = life

    async def reply(self, messages):
        await self.life.dawdle()
        start = max(index for index, message in enumerate(messages) if message.text in STEPS)
        calls = {
            call.id: (call.name, call.args.get("prompt")) for each in messages for call in each.tool_calls
        }
        results = [each for each in messages[start:] if each.role == "tool"]
        unknown = ("Not run", "interrupted")
        done = {calls[each.tool_call_id] for each in results if not each.text.startswith(unknown)}
        done |= {calls[each.tool_call_id] for each in results if each.name == "pay"}
        for step in STEPS[messages[start].text]:
            left = [
                ToolCall(f"{len(messages)}-{number}", name, {"prompt": value} if value else {})
                for number, (name, value) in enumerate(step)
                if (name, value) not in done and not self.has_transferred(name, results)
            ]
            if left:
                return Message("assistant", tool_calls=left)
        return "Done."

    def has_transferred(self, name, results):
        """A transfer whose result was lost shows in the tools that the model is offered."""
        offered = {each.name for each in self.model.requests[-1].tools}
        return name.startswith("transfer") and name not in offered and any(r.name == name for r in results)

    def agent(self):
        life = self.life

        @tool(repeatable=True, sequential=True)
        async def note(ctx: ToolContext, prompt: str):
            await life.dawdle()
            ctx.agent.state["notes"].append(prompt)

        @tool(repeatable=True)
        async def count(ctx: ToolContext, prompt: str):
            await life.dawdle()
            ctx.agent.state[prompt] = ctx.agent.state.get(prompt, 0) + 1

        @tool(approval=True)
        async def pay(prompt: str):
            await life.dawdle()
            life.log("desk paid")
            await life.dawdle()

        self.model = ScriptedModel(self.reply)
        helper = Agent(None, self.model, name="helper", tools=[note, count])
        desk = Agent(
            "Desk.", self.model, name="desk", tools=[note, count, helper.as_tool()], state={"notes": []}
        )
        billing = Agent("Billing.", self.model, name="billing", tools=[note, desk.as_handoff()])
        billing.tools.append(tool(pay, enabled=lambda agent: "d" not in agent.state["notes"]))
        desk.tools.append(billing.as_handoff())
        desk.on(ToolEnd, self.steer)
        desk.on(ModelStart, self.notice)
        desk.on(Event, lambda event: life.tick())
        desk.around("vote", SelfConsistency(2))
        return desk

    def steer(self, event):
        """A person says it again only if it never got through. The program does at every replay."""
        text = STEERS.get(event.args.get("prompt")) if event.error is None else None
        is_by_person = text == STEERS["d"]
        if text and not (is_by_person and (self.life.folder / "heard").exists()):
            event.agent.steer(text)

    def notice(self, event):
        if not self.life.plan.stored and any(each.text == STEERS["d"] for each in event.messages):
            (self.life.folder / "heard").touch()

    async def talk(self, agent):
        for prompt, trigger in (("Plan it.", None), ("Check it.", "vote")):
            if all(each.text != prompt for each in agent.messages):
                with suppress(espy.Paused):
                    await agent.ask(prompt, trigger)
            while agent.pending or agent.messages[-1].text != "Done.":
                for call in agent.pending:
                    agent.approve(call.id)
                with suppress(espy.Paused):
                    await agent.resume()
        said = [each.text for each in agent.messages if agent.messages.is_steer(each)]
        if agent.state != UNBROKEN or said != list(STEERS.values()):
            self.life.log("diverged", json.dumps(agent.state), said)
        self.life.log("desk ended")

    async def run(self):
        folder = self.life.folder
        if self.life.plan.stored:
            async with Conversations(folder / "desk.db").open("desk", self.agent()) as chat:
                await self.talk(chat)
        else:
            with espy.journal(folder / "desk.jsonl"):
                await self.talk(self.agent())
