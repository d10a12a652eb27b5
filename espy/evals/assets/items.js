// The list of items, with each flow's answers and the steps behind them.

const report = JSON.parse($("data").textContent);
const PAGE_OF_ITEMS = 50;
const COLOURS = 6;
const LISTS = {
  problems: "wrong, failed or unscored",
  wrong: "wrong",
  failed: "failed",
  unscored: "unscored",
  differ: "where flows differ",
  right: "right",
  all: "all",
};

const colourOf = (flow) => `flow-${Math.max(report.flows.indexOf(flow), 0) % COLOURS}`;
const markOf = (run) => run.marks[$("scorer").selectedIndex];
const writeScore = (score) => {
  const rounded = Number(score.toPrecision(4));
  return String(Number.isInteger(rounded) ? score : rounded); // A score just under 1 must not look whole.
};

/** Each model call and tool call of a run. A call shows only the messages that no earlier one has shown. */
function stepsView(run) {
  if (!run.steps) return el("p.aside", `The page has no room for this run's steps. They are in ${report.file}.`);
  if (!run.steps.length) return el("p.aside", "No model call or tool call was recorded for this run.");
  const shown = new Set();
  const views = (numbers) => numbers.map((number) => (shown.add(number), messageView(run.messages[number])));
  return run.steps.map((step, place) => {
    const earlier = listOf(step.request).filter((number) => shown.has(number));
    const fresh = listOf(step.request).filter((number) => !shown.has(number));
    const showEarlier = ({ target }) => {
      const whole = el("div", views(step.request));
      target.parentNode.replaceWith(whole);
      keepFocusAt(whole);
    };
    return section(
      [`${place + 1}. ${step.tool ? "Tool" : "Model"} `, el("small", step.tool ?? step.model, step.replayed && " · replayed")],
      el(
        "div",
        earlier.length > 0 && el("button.more", { click: showEarlier }, `Show the whole request, with ${plural(earlier.length, "message")} from above`),
        views(fresh),
      ),
      step.tool && el("div.box", textBlock(step.args)),
      "reply" in step && views([step.reply]),
      step.error && el("div.failure", textBlock(step.error)),
      !("reply" in step || step.error) && el("p.aside", "It was stopped before it ended."),
    );
  });
}

function runView(run, hasRepeats) {
  const [outcome, score] = markOf(run);
  const scores = report.scorers.map(({ name }, place) => {
    const [own, value] = run.marks[place];
    const reason = run.reasons?.[name];
    if (!("result" in run) || !(reason || report.scorers.length > 1)) return null;
    const label = report.scorers.length > 1 && el(`b.${own}`, `${name}: ${value === null ? "no score" : writeScore(value)} `);
    return el("p.reason", label, reason && marked(reason));
  });
  const steps = el("details.steps", el("summary", "Prompts, replies and tool calls"));
  steps.addEventListener("toggle", () => steps.append(el("div", stepsView(run))), { once: true });
  const isPartly = outcome === "wrong" && score !== 0;
  return el(
    `div.answer.${colourOf(run.flow)}.${outcome}`,
    el(
      "h4",
      el("span", run.flow),
      hasRepeats && el("small", `repeat ${run.repeat + 1}`),
      el(`span.badge.${outcome}`, isPartly ? `scores ${writeScore(score)}` : outcome),
    ),
    run.result === "" ? el("p.aside", "No text") : textBlock(run.error ?? run.outage ?? run.result),
    scores,
    steps,
  );
}

function itemView({ where, item, runs }, flows) {
  const columns = isObject(item) ? Object.entries(item) : [["value", item]];
  const sides = flows.map((flow) => runs.filter((run) => run.flow === flow)).filter((own) => own.length);
  return el(
    "article",
    el("h3.quiet", marked(report.source ? `${report.source}, ${where}` : where)),
    facts("dl.fields", columns.map(([name, value]) => [marked(name), textBlock(value)])),
    el("div.sides", sides.map((own) => el("div", own.map((run) => runView(run, own.length > 1))))),
  );
}

function isListed({ runs }, flows, list) {
  if (list === "differ") {
    const mean = (flow) => {
      const scores = runs.filter((run) => run.flow === flow).map((run) => markOf(run)[1]).filter((score) => score !== null);
      return scores.length ? (scores.reduce((sum, score) => sum + score) / scores.length).toPrecision(12) : null;
    };
    return new Set(report.flows.map(mean).filter(Boolean)).size > 1;
  }
  const outcomes = runs.filter((run) => flows.includes(run.flow)).map((run) => markOf(run)[0]);
  return list === "all" || outcomes.some((outcome) => (list === "problems" ? outcome !== "right" : outcome === list));
}

function searchedText(entry) {
  const answers = entry.runs.map((run) => [run.error ?? run.outage ?? run.result, run.reasons ?? ""]);
  return (entry.text ??= [entry.where, entry.item, ...answers.flat()].map((value) => readable(value)).join("\n"));
}

function showItems() {
  const query = $("search").value.trim();
  sought = query ? new RegExp(`(${query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i") : null;
  const chosen = $("flow").selectedIndex - 1;
  const flows = chosen < 0 ? report.flows : [report.flows[chosen]];
  const list = $("outcome").value;
  const lowest = ({ runs }) => Math.min(...runs.filter((run) => flows.includes(run.flow)).map((run) => markOf(run)[1] ?? Infinity));
  const found = report.items.filter((entry) => isListed(entry, flows, list) && (!sought || sought.test(searchedText(entry))));
  if (list === "wrong" || list === "problems") found.sort((one, other) => lowest(one) - lowest(other) || 0);
  const inAll = !query && report.scorers[$("scorer").selectedIndex].counts[chosen]?.[list];
  const capped = `The page holds ${thousands.format(report.items.length)} of the ${plural(report.count, "item")}, the worst first. ${report.file} has them all.`;
  $("found").textContent = [
    `${plural(found.length, "item")}${inAll > found.length ? ` of ${thousands.format(inAll)}` : ""}.`,
    report.items.length < report.count ? capped : "",
  ].join(" ");
  let shown = 0;
  const more = el("button.more", { click: () => keepFocusAt(showMore()[0]) });
  function showMore() {
    const views = found.slice(shown, (shown += PAGE_OF_ITEMS)).map((entry) => itemView(entry, list === "differ" ? report.flows : flows));
    more.before(...views);
    more.textContent = `Show more (${thousands.format(found.length - shown)} left)`;
    if (shown >= found.length) more.remove();
    return views;
  }
  $("items").replaceChildren(more);
  showMore();
}
