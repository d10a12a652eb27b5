// The verdict, the plot and the tables of one scorer, and the start of the page.

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(2));
  return node;
}

/** `numberOf` gives what a point's marker says. */
function plotView({ height, scores, costs, unit, points }, numberOf) {
  const line = ([x1, y1], [x2, y2], more = {}) => shape("line", { x1: `${x1}%`, y1, x2: `${x2}%`, y2, ...more });
  const text = (x, y, words, anchor = "middle") => shape("text", { x, y, "text-anchor": anchor }, words);
  const ofFlow = (point, kind, ...children) => shape("g", { class: `${kind} ${colourOf(point.flow)}` }, children);
  const svg = shape(
    "svg",
    { role: "img", height, "aria-label": "The score of each flow, with its 95% interval, against its cost" },
    scores.map(([y, label]) => [line([0, y], [100, y]), text(-14, y + 4, label, "end")]),
    costs.map(([x, label]) => [line([x, 0], [x, height]), text(`${x}%`, height + 26, label)]),
    text("50%", height + 44, unit),
    // A marker that had to move is joined to its point. Markers come last, so that no line crosses one.
    points.map((point) => {
      const [x, y] = point.at;
      const interval = line([x, point.interval[0]], [x, point.interval[1]]);
      return ofFlow(point, "interval", interval, line(point.at, point.marker, { class: "lead" }), shape("circle", { cx: `${x}%`, cy: y, r: 3 }));
    }),
    points.map((point) => {
      const [x, y] = point.marker;
      const number = text(`${x}%`, y + 4, String(numberOf(point.flow)));
      return ofFlow(point, "point", shape("title", {}, point.about), shape("circle", { cx: `${x}%`, cy: y, r: 10 }), number);
    }),
  );
  return el("figure", svg);
}

function flowsPlotView(plot) {
  const key = report.flows.map((flow, place) => el(`li.${colourOf(flow)}`, el("b", place + 1), ` ${flow}`));
  return [el("h2", "Score against cost"), el("ol.key", key), plotView(plot, (flow) => report.flows.indexOf(flow) + 1)];
}

/** What `tune` tried, and the recipes that won. */
function searchView({ spent, trials, plot, recipes }) {
  const recipeView = ([step, line, recipe]) =>
    el("details.recipe", { open: "" }, el("summary", step), el("div.box.code.text", line), el("div.box.whole", textBlock(recipe)));
  return el(
    "div",
    el("h2", "The winning recipes"),
    recipes.map(recipeView),
    el("h2", "The search"),
    el("p", { id: "spent" }, spent),
    el("p.quiet", "The plot has the trials that no other beat on both score and cost. A winner's score here flatters it, since it was chosen for that score."),
    plotView(plot, (trial) => trial),
    tableView(trials, "trials"),
  );
}

function tableView([header, ...rows], id) {
  const cell = (text, place) => el(`td.${id === "comparisons" && place === 1 ? text : ""}`, text);
  const table = el("table", { id }, el("tr", header.map((text) => el("th", text))), rows.map((row) => el("tr", row.map(cell))));
  return el("div.scroll", { tabindex: 0 }, table);
}

function showFigures() {
  const figures = report.scorers[$("scorer").selectedIndex];
  const items = report.count < report.total ? `${thousands.format(report.count)} of ${plural(report.total, "item")}` : plural(report.count, "item");
  $("headline").textContent = figures.headline;
  $("about").textContent = `${items}${report.repeats > 1 ? `, ${report.repeats} times each` : ""}, scored by ${figures.about}`;
  const method =
    "Each is paired by item. A verdict needs p under 0.05, after a correction for the number of comparisons. " +
    "Undecided does not mean equal: the interval says how large a difference there may be.";
  const view = el(
    "div",
    report.note && el("p.remark", { id: "note" }, report.note),
    figures.remarks.map((remark) => el("p.remark", remark)),
    figures.plot && flowsPlotView(figures.plot),
    tableView(figures.flows, "flows"),
    figures.comparisons.length > 1 && [el("h2", "Comparisons"), tableView(figures.comparisons, "comparisons"), el("p.quiet", method)],
    figures.more.filter(([, table]) => table.length > 1).map(([title, table]) => el("section", el("h2", title), tableView(table))),
  );
  $("figures").replaceChildren(view);
  showItems();
}

if (report.search) $("figures").after(searchView(report.search));
$("scorer").append(...report.scorers.map(({ name }) => el("option", name)));
$("choose").hidden = report.scorers.length < 2;
$("flow").append(...["every flow", ...report.flows].map((flow) => el("option", flow)));
$("outcome").append(...Object.entries(LISTS).map(([value, label]) => el("option", { value }, label)));
if (!report.items.some((entry) => isListed(entry, report.flows, "problems"))) $("outcome").value = "all";
$("scorer").addEventListener("change", showFigures);
$("flow").addEventListener("change", showItems);
$("outcome").addEventListener("change", showItems);
$("search").addEventListener("input", showItems);
showFigures();
