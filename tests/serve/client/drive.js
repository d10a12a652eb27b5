// Runs the real AG-UI client. Each line of input is a run, and each line of output is what the client then has.
import { createInterface } from "node:readline";
import { HttpAgent } from "@ag-ui/client";

let agent;
for await (const line of createInterface({ input: process.stdin })) {
  const { url, text, resume, fresh } = JSON.parse(line);
  if (fresh || !agent) agent = new HttpAgent({ url, threadId: "t" });
  agent.url = url;
  if (text) agent.addMessage({ id: crypto.randomUUID(), role: "user", content: text });
  const events = [];
  await agent.runAgent({ resume }, { onEvent: ({ event }) => void events.push(event) });
  console.log(JSON.stringify({ events, messages: agent.messages, interrupts: agent.pendingInterrupts }));
}
