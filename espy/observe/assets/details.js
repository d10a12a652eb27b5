// The pane that shows one step.

const STATUSES = { error: "failed", paused: "paused", cancelled: "cancelled", denied: "denied", unfinished: "never ended" };
const PAGE_OF_MESSAGES = 100;
const whenShown = []; // What views want done once they are in the document, and so have a size.

const statusClass = (step) => (Object.hasOwn(STATUSES, step.status) ? step.status : "ok");
const statusBadge = (step) => statusClass(step) !== "ok" && el(`span.badge.${step.status}`, STATUSES[step.status]);

/** The last few messages, and a button for those before them. */
function conversation(step) {
  const list = lists.get(step.list);
  const views = (from, to) => idsIn(list, from, to).map((id) => messageView(values.get(id)));
  let first = Math.max(0, list.length - Math.max(4, latestIds(step).length));
  // A search also finds messages further back, if this call was the first to send them.
  const found = sought && list.parts.find((part) => part.id && shownOf(values.get(part.id)).some((text) => sought.test(text)));
  const early = found && found.at < first ? messageView(values.get(found.id)) : null;
  const label = () => `Show earlier messages (${thousands.format(first)})`;
  const earlier = el("button.more", { click: showEarlier }, label());
  function showEarlier() {
    const end = first;
    first = Math.max(0, end - PAGE_OF_MESSAGES);
    const added = views(first, end);
    earlier.after(...added);
    earlier.textContent = label();
    if (first <= found?.at) early?.remove();
    if (first) return;
    earlier.remove();
    keepFocusAt(added[0]);
  }
  const system = valueOf(step.system);
  return section(
    ["Request", el("small", plural(list.length, "message"), step.edited && " · as edited by a listener")],
    system && messageView({ role: "system", content: system }),
    early,
    first > 0 && earlier,
    views(first, list.length),
  );
}

function schemaView(schema) {
  const about = schema?.runs_at_provider ? "Runs at the provider" : oneLine(schema?.description);
  const summary = el("summary", el("b", marked(asText(schema?.name))), el("span", about));
  return el("details.schema", summary, schema?.description && textBlock(schema.description), textBlock(schema?.parameters));
}

function modelSections(step) {
  const tools = listOf(valueOf(step.tools)).map((id) => schemaView(values.get(id)));
  const params = Object.entries(valueOf(step.params) ?? {}).map(([name, value]) => [marked(name), textBlock(value)]);
  const reply = valueOf(step.reply);
  return [
    conversation(step),
    reply && section(["Reply", reply.finish_reason === "length" && el("small", "cut off")], messageView(reply)),
    tools.length > 0 && section(["Tools offered", el("small", tools.length)], tools),
    step.output && section("Output schema", schemaView(valueOf(step.output))),
    params.length > 0 && section("Parameters", facts("dl.fields", params)),
  ];
}

function callSections(step) {
  const boxed = (title, field) => field !== undefined && section(title, el("div.box", textBlock(valueOf(field))));
  // A search's own repr would only say again, and worse, what its tree shows.
  const drawn = hasNote(step, "search") && asText(valueOf(step.result)).startsWith("Search(");
  return [
    step.prompt && section("Prompt", messageView(valueOf(step.prompt))),
    boxed("Arguments", step.args),
    !drawn && !(step.error && step.result === null) && boxed(step.error ? "What the model was told" : "Result", step.result),
  ];
}

function measures(step) {
  const { usage } = step;
  const including = (total, part, name) =>
    step.tokens > 0 && [thousands.format(total), part > 0 && el("small", `${thousands.format(part)} ${name}`)];
  const line = (value) => value != null && marked(oneLine(value));
  return facts("dl.measures", [
    ["Started", el("time", { title: new Date(step.time * 1000).toString() }, new Date(step.time * 1000).toLocaleTimeString())],
    ["Took", step.end !== undefined && timeSpan(step.duration)],
    ["First token", step.first_token && timeSpan(step.first_token - step.time)],
    ["Requests", usage.requests > (step.kind === "model" ? 1 : 0) && thousands.format(usage.requests)],
    ["Tokens in", including(usage.input_tokens, usage.cached_tokens, "cached")],
    ["Tokens out", including(usage.output_tokens, usage.reasoning_tokens, "reasoning")],
    ["Cost", costText(usage) && [costText(usage), step.paid !== usage && el("small", `${costText(step.paid) ?? "nothing"} paid in this run`)]],
    ["Cache saved", savingsView(usage)],
    ["Agent", line(step.agent)],
    ["Trigger", line(step.trigger)],
    ["Answered by", line(step.answered_by)],
    ["Call", line(step.call_id)],
  ]);
}

function showDetails(step) {
  const crumbs = [];
  for (let each = step.above; each && crumbs.length < 8; each = each.above) {
    crumbs.unshift(el("button", { click: () => select(each) }, each.name));
  }
  const error = valueOf(step.error);
  const flags = ["replayed", "approved"].filter((flag) => step[flag]).map((flag) => el("span.badge", flag));
  const view = el(
    "div",
    crumbs.length > 0 && el("div.crumbs", crumbs),
    el("h2", el(`span.kind.${step.kind}`, step.kind), el("span", marked(step.name)), statusBadge(step), flags),
    measures(step),
    step.status === "unfinished" && el("p.aside", "The trace has no end for this step: it was still running, or its process was killed."),
    error && el(`div.failure.${statusClass(step)}`, el("b", marked(asText(error.type))), textBlock(error.message)),
    step.notes.map(noteView),
    step.kind === "model" ? modelSections(step) : callSections(step),
  );
  $("details").replaceChildren(view);
  $("details").scrollTop = 0;
  for (const finish of whenShown.splice(0)) finish();
  showFirstMatch();
}

function showFirstMatch() {
  const match = $("details").querySelector("mark");
  if (!match) return;
  const folded = match.closest("details");
  if (folded && !match.closest("summary")) folded.open = true;
  const room = $("details").getBoundingClientRect();
  // A search's tree has already scrolled to its own match.
  if (match.getBoundingClientRect().bottom > room.bottom) match.scrollIntoView({ block: "center", inline: "nearest" });
}
