// The trace: its steps as a tree, their place on the timeline, and what they say.

function parseTrace(json) {
  // An id too long for a double must keep its digits. A reviver is slow, so it is used only then.
  const exact = (_, value, { source } = {}) => (/^-?\d{16,}$/.test(source) ? JSON.rawJSON(source) : value);
  return JSON.parse(json, JSON.rawJSON && /[:,[]-?\d{16,}[,\]}]/.test(json) ? exact : undefined);
}

const trace = parseTrace($("data").textContent);
const values = new Map(Object.entries(trace.values));
const steps = trace.steps;
const stepsById = new Map();
const roots = [];

/** A field's value, whether it stands in place or is stored apart. */
const valueOf = (field) => (isObject(field) && Object.keys(field).join() === "$ref" ? values.get(field.$ref) : field);

// Lists of messages

const lists = new Map();
for (const [name, written] of Object.entries(trace.lists)) lists.set(name, { written });

/** Give the list its parts, each `{at, length}` with an `id`, or a `base` list and where in it `from`. */
function arrange(list) {
  list.length = 0;
  list.parts = list.written.map((written) => {
    const part = { at: list.length, length: 1, id: written };
    if (Array.isArray(written)) {
      const [name, from, to] = written;
      Object.assign(part, { id: null, base: lists.get(name), from, length: to - from });
      // A slice of a slice goes straight to its source, or a vote's last sample would pass through all the rest.
      const within = part.base.parts?.find((p) => p.base && p.at <= from && to <= p.at + p.length);
      if (within) Object.assign(part, { base: within.base, from: within.from + from - within.at });
    }
    list.length += part.length;
    return part;
  });
}
lists.forEach(arrange);

/** The ids of a list's messages, from one place up to another. */
function idsIn(list, from, to) {
  const ids = [];
  const todo = [{ base: list, from, length: to - from }];
  while (todo.length) {
    const next = todo.pop();
    if (next.id) ids.push(next.id);
    for (const part of next.base?.parts.toReversed() ?? []) {
      const start = Math.max(next.from, part.at);
      const length = Math.min(next.from + next.length, part.at + part.length) - start;
      if (length > 0) todo.push({ ...part, from: part.from + start - part.at, length });
    }
  }
  return ids;
}

/** The ids of the messages since the model last spoke: what this call was asked. */
function latestIds(step) {
  const list = lists.get(step.list);
  const ids = idsIn(list, Math.max(0, list.length - 8), list.length);
  return ids.slice(ids.findLastIndex((id) => values.get(id)?.role === "assistant") + 1);
}

const partsOf = (message) => (Array.isArray(message?.content) ? message.content : [message?.content ?? ""]);
const textOf = (message) => partsOf(message).filter((part) => typeof part === "string").join("\n");

// The tree

for (const step of steps) {
  step.above = stepsById.get(step.parent);
  step.depth = step.above ? step.above.depth + 1 : 0;
  step.children = [];
  step.notes ??= [];
  step.status = step.kind === "note" ? "ok" : step.end === undefined ? "unfinished" : (step.status ?? "ok");
  if (step.denied) step.status = "denied";
  // A tool call is announced before its siblings' listeners have run, and begins after.
  step.began = step.end === undefined ? step.time : Math.max(step.time, step.end - step.duration);
  step.last = Math.max(step.began, step.end ?? 0);
  (step.above?.children ?? roots).push(step);
  stepsById.set(step.id, step);
}

function totalUsage(parts) {
  const total = { requests: 0, input_tokens: 0, output_tokens: 0, cached_tokens: 0, reasoning_tokens: 0, cost: 0 };
  for (const { usage } of parts) {
    for (const name in total) total[name] += Number(usage[name]) || 0;
    total.unpriced ||= usage.unpriced || usage.cost === null;
  }
  return total;
}

for (const step of steps.toReversed()) {
  step.usage = totalUsage(step.usage ? [step] : step.children);
  step.tokens = step.usage.input_tokens + step.usage.output_tokens;
  if (step.above) step.above.last = Math.max(step.above.last, step.last);
}

function costText({ cost, unpriced, requests }) {
  if (unpriced) return cost ? `over ${dollars(cost)}` : "unknown";
  return requests ? dollars(cost) : null;
}

// The timeline leaves out the time when nothing ran, since one trace may hold days of runs.

let activeTime = 0;
{
  let reached = -Infinity;
  let shift = 0;
  for (const root of roots.toSorted((a, b) => a.time - b.time)) {
    if (root.time > reached) shift = root.time - activeTime;
    reached = Math.max(reached, root.last);
    activeTime = reached - shift;
    root.shift = shift;
  }
  for (const step of steps) {
    step.shift ??= step.above.shift;
    step.from = step.began - step.shift;
    step.to = step.last - step.shift;
  }
}

// What steps say

const callText = (call) => `${call?.name}(${asText(call?.malformed ?? call?.args)})`;
const saidIn = (message) => [textOf(message), ...listOf(message?.tool_calls).map(callText)].join(" ");

const hasNote = (step, ...names) => Boolean(step?.notes.some((note) => names.includes(note.name)));

function previewOf(step) {
  // The states of a search tend to begin alike.
  if (step.args && hasNote(step.above, "search")) return oneLine(asText(valueOf(step.args)).trim().split("\n").at(-1));
  if (step.kind === "model") return oneLine(step.reply ? saidIn(valueOf(step.reply)) : valueOf(step.error)?.message);
  if (step.kind === "tool") return oneLine(valueOf(step.args));
  return oneLine(step.prompt ? textOf(valueOf(step.prompt)) : valueOf(step.args ?? step.result));
}

const replies = new Set(steps.map((step) => step.reply?.$ref));

/** The steps that hold what is sought. A message counts where it is new, and not in every later call. */
function stepsMatching(pattern) {
  const holds = (value) =>
    value !== null && typeof value === "object" && !JSON.isRawJSON?.(value)
      ? Object.entries(value).some(([key, item]) => (!Array.isArray(value) && pattern.test(key)) || holds(item))
      : value != null && pattern.test(asText(value));
  const tested = new Map();
  const says = (id) => {
    const message = values.get(id);
    if (!tested.has(id)) tested.set(id, holds([saidIn(message), message?.reasoning]));
    return tested.get(id);
  };
  return steps.filter((step) => {
    const error = valueOf(step.error);
    const notes = step.notes.map((note) => [note.name, valueOf(note.data)]);
    const fields = [step.name, step.agent, step.trigger, step.system, step.args, step.result].map(valueOf);
    if (holds([fields, error?.type, error?.message, notes])) return true;
    const ids = step.list ? [...latestIds(step), ...lists.get(step.list).parts.map((part) => part.id)] : [];
    return [...ids.filter((id) => !replies.has(id)), step.prompt?.$ref, step.reply?.$ref].some((id) => id && says(id));
  });
}
