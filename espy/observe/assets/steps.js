// The tree of steps with its timeline. Only the rows in view are in the document.

const ROW = 28;
const view = {
  rows: [],
  selected: null,
  matches: null, // While a filter is on, the steps that pass it.
  kept: null, // Those, and the steps around them.
  zoomed: null,
};

function listRows() {
  view.rows = [];
  const todo = roots.toReversed();
  while (todo.length) {
    const step = todo.pop();
    if (view.kept && !view.kept.has(step)) continue;
    step.row = view.rows.push(step) - 1;
    if (!step.collapsed) for (const child of step.children.toReversed()) todo.push(child);
  }
  $("rows").style.height = `${view.rows.length * ROW}px`;
  $("fold").textContent = canCollapse() ? "Collapse" : "Expand";
  drawRows();
}

const isListed = (step) => view.rows[step?.row] === step && step !== undefined;

function timeRange() {
  const [from, to] = view.zoomed ? [view.zoomed.from, view.zoomed.to] : [0, activeTime];
  return { from, length: Math.max(to - from, 1e-6) };
}

function barView(step) {
  const { from, length } = timeRange();
  const [start, end] = [step.from, step.to].map((time) => Math.min(100, Math.max(0, (100 * (time - from)) / length)));
  if (step.to < from || step.from > from + length) return null;
  return el(`i.${step.kind}.${statusClass(step)}`, { style: { left: `${start}%`, width: `${end - start}%` } });
}

/** The first calls inside a folded step, whose bars its own row then shows. */
function foldedCalls(step) {
  const inside = step.collapsed ? step.children.slice(0, 40) : [];
  for (const each of inside) inside.push(...each.children.slice(0, 40 - inside.length));
  return inside.filter((each) => each.kind !== "action");
}

function scoreBadge(step) {
  const isScored = (each) => each.name === "evaluate" && hasNote(each.above, "search");
  const scoreOf = (each) => (isScored(each) ? each.result : each.sample?.score);
  if (scoreOf(step) == null) return null;
  step.above.writeScore ??= scoreWriter(step.above.children.map(scoreOf));
  return el("span.badge", step.above.writeScore(scoreOf(step)));
}

function rowView(step) {
  const parent = step.children.length > 0;
  const around = view.matches && !view.matches.has(step);
  return el(
    `div.row.${around ? "around" : ""}.${step.sample ? "sample" : ""}`,
    {
      id: `row-${step.row}`,
      role: "treeitem",
      "aria-level": step.depth + 1,
      "aria-selected": step === view.selected,
      "aria-expanded": parent ? !step.collapsed : null,
      "data-row": step.row,
      style: { top: `${step.row * ROW}px` },
    },
    el(
      "span.label",
      el("span.indent", { style: { width: `${Math.min(step.depth, 12) * 14}px` } }),
      el(parent ? "span.twist" : "span.leaf"),
      el(`span.dot.${step.kind}`, { title: step.kind }),
      step.agent && step.agent !== step.above?.agent && el("span.agent", marked(step.agent)),
      el("b", marked(oneLine(step.name))),
      statusBadge(step),
      [...new Set(step.notes.map((note) => note.name))].slice(0, 2).map((name) => el("span.badge.note", oneLine(name))),
      el("span.preview", marked(previewOf(step))),
      scoreBadge(step),
      step.sample && step.status === "ok" && fateBadge(step.sample),
    ),
    el("span.number", step.tokens > 0 && abridged.format(step.tokens)),
    el("span.number", step.end !== undefined && timeSpan(step.duration)),
    el("span.lane", barView(step), foldedCalls(step).map(barView)),
  );
}

let drawnFrom = null;

function drawRows({ ifMoved = false } = {}) {
  const { scrollTop, clientHeight } = $("steps");
  const first = Math.max(0, Math.floor(scrollTop / ROW) - 10);
  if (ifMoved && first === drawnFrom) return;
  drawnFrom = first;
  const shown = view.rows.slice(first, first + Math.ceil(clientHeight / ROW) + 21).map(rowView);
  const nothing = steps.length ? "No step matches." : "This trace has no steps yet.";
  $("rows").replaceChildren(...(view.rows.length ? shown : [el("p.empty", nothing)]));
  $("steps").setAttribute("aria-activedescendant", isListed(view.selected) ? `row-${view.selected.row}` : "");
}

function drawAxis() {
  const { from, length } = timeRange();
  $("axis").replaceChildren(el("span", from ? timeSpan(from) : "0"), el("span", timeSpan(from + length)));
  $("axis").classList.toggle("zoomed", Boolean(view.zoomed));
}

function reveal(step) {
  for (let each = step.above; each; each = each.above) each.collapsed = false;
}

function select(step) {
  if (!step) return;
  view.selected = step;
  if (!isListed(step)) {
    reveal(step);
    listRows();
  }
  if (isListed(step)) {
    const pane = $("steps");
    pane.scrollTop = Math.min(step.row * ROW, Math.max(pane.scrollTop, (step.row + 1) * ROW - pane.clientHeight));
  }
  drawRows();
  showDetails(step);
}

function collapse(step, collapsed) {
  step.collapsed = collapsed;
  listRows();
}

/** Select a step that the details lead to. The button that was pressed goes, so the focus needs a new place. */
function goTo(step) {
  select(step);
  $("details").focus();
}

// A lone root stays open: folded, the whole trace would be one row.
const isFoldable = (step) => step.children.length > 0 && (Boolean(step.above) || roots.length > 1);
const canCollapse = () => view.rows.some((step) => isFoldable(step) && !step.collapsed);

function collapseAll() {
  const collapsed = canCollapse();
  for (const step of steps) step.collapsed = collapsed && isFoldable(step);
  listRows();
  let step = view.selected;
  while (step && !isListed(step)) step = step.above;
  select(step);
}

function zoom(step) {
  view.zoomed = view.zoomed === step ? null : step;
  drawAxis();
  drawRows();
}

/** List only these steps, with those around them; or all, given null. */
function filterRows(matches) {
  view.matches = matches && new Set(matches);
  view.kept = matches && new Set(matches);
  for (const step of view.kept ?? []) {
    // A set's loop also visits what is added to it, so this climbs to the roots.
    if (!step.above) continue;
    view.kept.add(step.above);
    step.above.collapsed = false;
  }
  listRows();
  select(!matches || view.matches.has(view.selected) ? view.selected : view.rows.find((step) => view.matches.has(step)));
}

function nextMatch(direction) {
  const rows = view.rows.filter((step) => view.matches?.has(step));
  const here = isListed(view.selected) ? view.selected.row : -1;
  select(direction > 0 ? (rows.find((step) => step.row > here) ?? rows[0]) : (rows.findLast((step) => step.row < here) ?? rows.at(-1)));
}

function move(by) {
  const here = isListed(view.selected) ? view.selected.row : 0;
  select(view.rows[Math.min(view.rows.length - 1, Math.max(0, here + by))]);
}
