// What this tab has sent. A message stays here until its thread is seen to have it, and otherwise goes back to its draft.

const MOST_STREAMS = 3;
const owner = kept("owner", null);
const drafts = kept("drafts", {}); // The text that is not sent, by thread.
const sent = kept("sent", []); // Each is {id, thread, text}, and once its run has ended, maybe a `reason` or `isAnswered`.
const streams = new Set(); // The runs that this tab is listening to. Each is {thread, prompt, messages, decided, hasEnded}.
const problems = new Map(); // What last went wrong in each thread.
const returnedIds = new Map(); // The id of each text that went back. With it, a server that did get the text answers it only once.

const draftOf = (thread) => (Object.hasOwn(drafts.get(), thread) ? drafts.get()[thread] : "");
const sentTo = (thread) => sent.get().filter((message) => message.thread === thread);
const streamsOf = (thread) => [...streams].filter((stream) => stream.thread === thread);
const isStreaming = (message) => [...streams].some((stream) => stream.prompt === message && !stream.hasEnded);

function setDraft(thread, text) {
  drafts.set(Object.fromEntries(Object.entries({ ...drafts.get(), [thread]: text }).filter(([, each]) => each)));
}

/** Whoever signs in next in this tab must not find the last user's text. */
function belongTo(user) {
  if (owner.get() !== null && owner.get() !== user) {
    drafts.set({});
    sent.set([]);
  }
  owner.set(user);
}

function forget(message) {
  sent.set(sent.get().filter((each) => each !== message));
}

/** Look after the messages of a turn that another tab began, since that tab may be gone. */
function claim(thread) {
  const turn = thread.messages.slice(thread.messages.findLastIndex((message) => message.metadata?.usage) + 1);
  const others = turn.filter(({ id, role, content }) => role === "user" && content && !sentTo(thread.id).some((each) => each.id === id));
  sent.set([...others.map(({ id, content }) => ({ id, thread: thread.id, text: content })), ...sent.get()]);
}

function giveBack(messages, reason) {
  const { thread } = messages[0];
  messages.forEach(forget);
  for (const message of messages) returnedIds.set(`${thread} ${message.text}`, message.id);
  setDraft(thread, [...messages.map((message) => message.text), draftOf(thread)].filter(Boolean).join("\n\n"));
  problems.set(thread, `${reason} Your message is back in the box below.`);
}

/** Hold messages whose streams had ended against the thread as it was read after that. */
function settle(messages, thread) {
  const lost = [];
  for (const message of messages.filter((each) => sent.get().includes(each))) {
    const isKept = thread.messages.some((each) => each.id === message.id);
    if (message.isAnswered || (isKept && !thread.running)) forget(message);
    else if (!isKept && (message.reason || !thread.running)) lost.push(message);
  }
  // Messages that were stopped together go back together, and so stay in their order.
  const isEnding = sentTo(thread.id).some((each) => each.reason && !messages.includes(each));
  if (lost.length && !isEnding) giveBack(lost, lost[0].reason ?? "The reply was cut short.");
}

function send(model, thread, text, onChange) {
  const returned = `${thread} ${text}`;
  const prompt = { id: returnedIds.get(returned) ?? newId(), thread, text };
  returnedIds.delete(returned);
  sent.set([...sent.get(), prompt]);
  return run(model, thread, { messages: [{ id: prompt.id, role: "user", content: text }] }, onChange, prompt);
}

/** Start a run and follow it. `onChange` is called at each event, and awaited at the end. */
async function run(model, thread, input, onChange, prompt) {
  const stream = { thread, prompt, messages: new Map(), decided: input.resume?.[0].interruptId };
  let last = null;
  streams.add(stream);
  problems.delete(thread);
  onChange();
  try {
    for await (last of runEvents(model, { threadId: thread, ...input })) {
      // A browser opens only six connections to a server, and the page needs some to read and to stop.
      if (last.type === "RUN_STARTED" && streams.size > MOST_STREAMS) break;
      apply(last, stream.messages);
      onChange();
    }
  } catch (error) {
    // Any other error is a stream that broke. The run may be going on, and reading the thread will tell.
    if (error instanceof Failure && prompt) giveBack([prompt], error.message);
    else if (error instanceof Failure) problems.set(thread, error.message);
  }
  const reason = last?.type === "RUN_ERROR" ? last.message : last?.outcome?.type === "cancelled" ? "Stopped." : undefined;
  if (reason) problems.set(thread, reason);
  if (prompt) Object.assign(prompt, { reason, isAnswered: last?.type === "RUN_FINISHED" && !reason });
  stream.hasEnded = true;
  await onChange({ hasEnded: true });
  streams.delete(stream);
  onChange();
}

/** Change a run's messages as an event says. Snapshots are ignored, since the page reads the thread itself. */
function apply(event, messages) {
  const change = (id, role, fields) => messages.set(id, { id, role, ...messages.get(id), ...fields });
  const id = event.messageId ?? event.parentMessageId;
  const longer = () => ({ content: (messages.get(id)?.content ?? "") + event.delta });
  if (event.type === "TEXT_MESSAGE_CONTENT") change(id, "assistant", longer());
  if (event.type === "REASONING_MESSAGE_CONTENT") change(id, "reasoning", longer());
  if (event.type === "TOOL_CALL_RESULT") change(id, "tool", { toolCallId: event.toolCallId, content: event.content });
  if (event.type === "TOOL_CALL_START") {
    const call = { id: event.toolCallId, function: { name: event.toolCallName, arguments: "" } };
    change(id, "assistant", { toolCalls: [...(messages.get(id)?.toolCalls ?? []), call] });
  }
  if (event.type === "TOOL_CALL_ARGS") {
    const calls = [...messages.values()].flatMap((message) => message.toolCalls ?? []);
    calls.findLast((call) => call.id === event.toolCallId).function.arguments += event.delta;
  }
}

/** The thread's messages, with what this tab has sent and heard since they were read. */
function withNews(thread) {
  const messages = new Map(thread.messages.map((message) => [message.id, message]));
  const addPrompt = ({ id, text }) => messages.has(id) || messages.set(id, { id, role: "user", content: text });
  const waiting = sentTo(thread.id);
  for (const stream of streamsOf(thread.id)) {
    const { prompt } = stream;
    if (waiting.includes(prompt)) addPrompt(prompt);
    else if (prompt && !messages.has(prompt.id)) continue; // Its turn was undone.
    for (const [id, message] of stream.messages) messages.set(id, { ...messages.get(id), ...message });
  }
  waiting.forEach(addPrompt);
  return [...messages.values()];
}
