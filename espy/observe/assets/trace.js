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

function totalUsage(usages) {
  const total = { requests: 0, input_tokens: 0, output_tokens: 0, cached_tokens: 0, reasoning_tokens: 0, cost: 0 };
  Object.assign(total, { cache_write_tokens: 0, cache_savings: 0 });
  const names = Object.keys(total);
  for (const usage of usages) {
    for (const name of names) total[name] += Number(usage[name]) || 0;
    total.unpriced ||= usage.unpriced || usage.cost === null;
  }
  return total;
}

/** What the step used, less what was replayed inside it. */
function paidUsage(step) {
  if (step.replayed) return totalUsage([]);
  const paid = { ...step.usage };
  for (const child of step.children.filter((each) => each.paid !== each.usage)) {
    for (const name in paid) if (name !== "unpriced") paid[name] -= child.usage[name] - child.paid[name];
  }
  if (paid.requests === step.usage.requests) return step.usage;
  return paid.requests > 0 ? paid : totalUsage([]);
}

for (const step of steps.toReversed()) {
  step.usage = totalUsage(step.usage ? [step.usage] : step.children.map((child) => child.usage));
  step.paid = paidUsage(step);
  step.tokens = step.usage.input_tokens + step.usage.output_tokens;
  if (step.above) step.above.last = Math.max(step.above.last, step.last);
}

/** What a provider's prompt cache did: the dollars if they are known, and the share of the input that it held. */
function savingsView({ cache_savings: saved, cached_tokens: read, input_tokens: input }) {
  const share = read > 0 && `${Math.round((100 * read) / input)}% of input`;
  if (Math.abs(saved) < 1e-12) return share;
  return [saved > 0 ? dollars(saved) : `−${dollars(-saved)}`, el("small", share || "written, not yet read")];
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

/** All that the page shows of a message, as texts. */
function shownOf(message) {
  const calls = listOf(message?.tool_calls).flatMap((call) => [call?.id, callText(call), readable(call?.malformed ?? call?.args)]);
  const cited = listOf(message?.citations).flatMap((citation) => [citation?.source, citation?.title, citation?.text]);
  const files = partsOf(message).map((part) => part?.name);
  return [textOf(message), message?.reasoning, message?.name, message?.tool_call_id, ...calls, ...cited, ...files].map((each) => asText(each ?? ""));
}

const hasNote = (step, ...names) => Boolean(step?.notes.some((note) => names.includes(note.name)));

function previewOf(step) {
  // The states of a search tend to begin alike.
  if (step.node?.added) return oneLine(step.node.added);
  if (step.args && hasNote(step.above, "search")) return oneLine(asText(valueOf(step.args)).trim().split("\n").at(-1));
  // The samples of a flow are all given the same, and differ in what they give.
  if (step.sample?.answer != null) return step.sample.label;
  if (step.kind === "action" && hasNote(step.above, ...SAMPLES_IN.keys())) {
    return oneLine(step.error ? valueOf(step.error).message : valueOf(step.result));
  }
  if (step.kind === "model") return oneLine(step.reply ? saidIn(valueOf(step.reply)) : valueOf(step.error)?.message);
  if (step.kind === "tool") return oneLine(valueOf(step.args));
  return oneLine(step.prompt ? textOf(valueOf(step.prompt)) : valueOf(step.args ?? step.result));
}

const replies = new Set(steps.map((step) => step.reply?.$ref));

/** The steps that show what is sought. A message or a tool counts where it is new, and not in every later call. */
function stepsMatching(pattern) {
  // A row shows a value as compact JSON, and the details lay it out.
  const holds = (value) => value != null && (pattern.test(readable(value)) || pattern.test(asText(value)));
  const tested = new Map();
  const says = (id) => {
    if (!tested.has(id)) tested.set(id, shownOf(values.get(id)).some(holds));
    return tested.get(id);
  };
  const offered = new Set();
  return steps.filter((step) => {
    const error = valueOf(step.error);
    const schemas = [...listOf(valueOf(step.tools)), step.output?.$ref].filter((id) => id && !offered.has(id) && offered.add(id));
    const fields = [step.name, step.agent, step.trigger, step.call_id, step.answered_by, step.system, step.args, step.result];
    const shown = [...fields.map(valueOf), error?.type, error?.message, ...Object.entries(valueOf(step.params) ?? {}).flat()];
    const noted = step.notes.flatMap((note) => [note.name, ...textsOfNote(note).filter((text) => text !== false)]);
    shown.push(step.sample && fateOf(step.sample)?.[1]);
    for (const id of schemas) shown.push(...Object.values(values.get(id) ?? {}));
    if (shown.some(holds) || noted.some(holds)) return true;
    const ids = step.list ? [...latestIds(step), ...lists.get(step.list).parts.map((part) => part.id)] : [];
    return [...ids.filter((id) => !replies.has(id)), step.prompt?.$ref, step.reply?.$ref].some((id) => id && says(id));
  });
}
