// Drawing a conversation. It is a list of rows, and a row is drawn again only when its data has changed.

const unfolded = new Map(); // What the reader has opened or closed, by the row's key.
const FLOWS = { vote: "Vote", best_of: "Best of", refine: "Refinement", cascade: "Cascade", search: "Search" };

/** Make `parent`'s children these rows. Each is `{key, draw, data}`, and `grows` if it is Markdown. The focus stays where it was. */
function showRows(parent, rows) {
  const old = new Map([...parent.children].map((node) => [node.row.key, node]));
  const controlsOf = (node) => [...node.querySelectorAll("a, button, input, summary")];
  const keys = new Set(rows.map((row) => row.key));
  for (const [key, node] of old) if (!keys.has(key)) node.remove();
  let next = parent.firstElementChild;
  for (const { key, draw, data, grows } of rows) {
    const signature = JSON.stringify(data);
    const before = old.get(key);
    if (grows && before && before.row.signature !== signature) {
      grow(before.querySelector(".markdown") ?? before, markdown(data));
      before.row.signature = signature;
    }
    const node = before?.row.signature === signature ? before : Object.assign(draw(data, key), { row: { key, signature } });
    const focused = before && node !== before ? controlsOf(before).indexOf(document.activeElement) : -1;
    if (node !== next) parent.insertBefore(node, next);
    if (node !== before) before?.remove();
    controlsOf(node)[focused]?.focus({ preventScroll: true });
    next = node.nextElementSibling;
  }
}

/** Make `node` like `fresh`, keeping what is the same. So a selection or a scrolled block survives a streaming reply. */
function grow(node, fresh) {
  if (node.isEqualNode(fresh)) return;
  if (node instanceof Text && fresh instanceof Text && fresh.data.startsWith(node.data)) return node.appendData(fresh.data.slice(node.length));
  if (!node.cloneNode().isEqualNode(fresh.cloneNode())) return node.replaceWith(fresh);
  const children = [...node.childNodes];
  const wanted = [...fresh.childNodes];
  children.forEach((child, place) => (place < wanted.length ? grow(child, wanted[place]) : child.remove()));
  for (const child of wanted.slice(children.length)) node.append(child);
}

function messageRows(messages, { pending, isWorking }) {
  const rows = [];
  const add = (key, draw, data) => rows.push({ key, draw, data });
  messages.forEach((message, place) => {
    const { id, role, content, toolCalls = [], metadata = {} } = message;
    if (role === "user") add(id, drawPrompt, { content, note: metadata.attachments?.join(", ") });
    if (role === "system") add(id, (text) => el("p.remark", text), content);
    if (role === "reasoning") rows.push({ key: id, draw: drawReasoning, data: content, grows: true });
    if (role === "assistant" && content) rows.push({ key: id, draw: markdown, data: content, grows: true });
    if (metadata.sources) add(`${id} sources`, drawSources, metadata.sources);
    const after = toolCalls.length ? messages.slice(place + 1, place + toolCalls.length + 30) : [];
    const end = after.findIndex((each) => each.role === "assistant");
    toolCalls.forEach((call, number) => {
      const result = after.slice(0, end < 0 ? undefined : end).find((each) => each.toolCallId === call.id);
      if (!result && pending.some((each) => each.toolCallId === call.id)) return;
      // If no reply follows a result, as when the model is down, the result is all that the reader has.
      const isOutcome = Boolean(result) && end < 0 && !isWorking;
      add(`${id} call ${number}`, drawCall, { ...call.function, result: result?.content, failed: Boolean(result?.error), isOutcome });
    });
    metadata.flows?.forEach((flow, number) => add(`${id} flow ${number}`, drawFlow, flow));
    if (metadata.usage) add(`${id} usage`, drawUsage, metadata.usage);
  });
  return rows;
}

function fold(key, startsOpen, summary, ...content) {
  const remember = () => unfolded.set(key, !details.open);
  const details = el("details", el("summary", { click: remember }, ...summary), ...content);
  details.open = unfolded.get(key) ?? startsOpen;
  return details;
}

const drawPrompt = ({ content, note }) => el("div.said", { dir: "auto" }, content, note && el("small", note));
const drawReasoning = (text, key) => fold(key, false, ["Reasoning"], markdown(text));

function drawCall({ name, arguments: written, result, failed, isOutcome }, key) {
  let args = written;
  try {
    args = parseExactly(written);
  } catch {} // The model wrote something else, which is shown as it is.
  const state = result === undefined ? "…" : el(failed ? "span.bad" : "span", oneLine(result));
  return fold(key, isOutcome, [el("b", name), state], textBlock(args), result !== undefined && textBlock(result));
}

function drawSources(sources) {
  const item = ({ source, title, page }) => el("li", link(source, [source, title, page && `page ${page}`].filter(Boolean).join(" · ")));
  return el("div.sources", el("small", "Sources"), el("ul", sources.map(item)));
}

function drawFlow({ name, count, samples }, key) {
  const score = scoreWriter(samples.map((sample) => sample.score));
  const winner = samples.findIndex((sample) => sample.won);
  const drawSample = (sample, place) =>
    el(
      "div.sample",
      el("small", `Sample ${place + 1} `, sample.score !== null && `· score ${score(sample.score)} `),
      sample.won && el("span.badge.winner", "won"),
      sample.failed && el("span.badge.failed", "failed"),
      markdown(sample.text),
    );
  const outcome = winner < 0 ? "none was kept" : `number ${winner + 1} won`;
  return fold(key, false, [el("b", FLOWS[name]), `${plural(count, "sample")}, ${outcome}`], samples.map(drawSample));
}

function drawUsage({ requests, input_tokens, output_tokens, cost }) {
  const tokens = `${plural(input_tokens + output_tokens, "token")} (${thousands.format(input_tokens)} in, ${thousands.format(output_tokens)} out)`;
  return el("small.usage", [tokens, requests > 1 && plural(requests, "request"), cost == null ? "price unknown" : dollars(cost)].filter(Boolean).join(" · "));
}

/** A call that awaits approval. All of its arguments are shown, however long, since they are what is approved. */
function drawPending({ name, args, mayApprove }, decide) {
  const reason = el("input", { "aria-label": "Why you deny it", placeholder: "Reason, if any" });
  // A decided card goes at once, so the second click of a double click could land on the next.
  const onClick = (payload) => (event) => event.detail > 1 || decide(payload());
  const choices = el(
    "div.choices",
    el("button.primary", { click: onClick(() => ({ approved: true })) }, "Approve"),
    el("button", { click: onClick(() => ({ approved: false, reason: reason.value })) }, "Deny"),
    reason,
  );
  return el(
    "section.pending",
    { "aria-label": `${name} awaits approval` },
    el("p", el("b", name), mayApprove ? " needs your approval." : " is waiting for approval. The outcome will appear here."),
    el("div.text.code", readable(args)),
    mayApprove && choices,
  );
}
