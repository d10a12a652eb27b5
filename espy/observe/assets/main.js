// The totals, the controls and the keyboard.

/** Whether a call was made in this run, or why not. */
function outcomeOf(step) {
  if (step.replayed) return "replayed";
  const unsent = step.kind === "model" && !step.usage.requests;
  if (step.status === "denied" || (unsent && step.status === "error")) return "refused";
  return step.status === "paused" || (unsent && step.status === "cancelled") ? "not made" : "made";
}

function showTotals() {
  const usage = totalUsage(roots.map((root) => root.paid));
  const calls = Object.groupBy(steps.filter((step) => step.kind === "model" || step.kind === "tool"), outcomeOf);
  const count = (list) => list?.length > 0 && thousands.format(list.length);
  const made = calls.made ?? [];
  const failed = count(made.filter((step) => step.status === "error"));
  const totals = facts("dl", [
    ["Model calls", count(made.filter((step) => step.kind === "model")) || "0"],
    ["Tool calls", count(made.filter((step) => step.kind === "tool"))],
    ["Failed calls", failed && el("span.bad", failed)],
    ["Refused", count(calls.refused)],
    ["Replayed", count(calls.replayed)],
    ["Tokens", thousands.format(usage.input_tokens + usage.output_tokens)],
    ["Cost", costText(usage)],
    ["Cache saved", savingsView(usage)],
    ["Time", timeSpan(activeTime)],
  ]);
  $("totals").replaceChildren(...totals.children);
  $("name").textContent = trace.name;
  document.title = `${trace.name} · espy`;
}

let typing = null;

function applyFilters() {
  clearTimeout(typing);
  typing = null;
  const query = $("search").value.trim();
  sought = query ? new RegExp(`(${query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i") : null;
  let matches = sought && stepsMatching(sought);
  if ($("problems").ariaPressed === "true") matches = (matches ?? steps).filter((step) => step.status !== "ok");
  $("found").textContent = matches ? plural(matches.length, "match", "es") : "";
  filterRows(matches);
}

function toggleProblems() {
  $("problems").ariaPressed = String($("problems").ariaPressed !== "true");
  applyFilters();
}

function toggleTheme() {
  const { dataset } = document.documentElement;
  const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = dark ? "light" : "dark";
}

function goIn(step) {
  if (step.collapsed && step.children.length) collapse(step, false);
  else select(step.children.find(isListed));
}

function goOut(step) {
  if (step.children.length && !step.collapsed) collapse(step, true);
  else select(step.above);
}

const pageOfRows = () => Math.floor($("steps").clientHeight / ROW) - 1;

// These keys scroll or press elsewhere, so they move through the steps only while those have the focus.
const STEP_KEYS = {
  ArrowDown: () => move(1),
  ArrowUp: () => move(-1),
  ArrowRight: goIn,
  ArrowLeft: goOut,
  PageDown: () => move(pageOfRows()),
  PageUp: () => move(-pageOfRows()),
  Home: () => move(-Infinity),
  End: () => move(Infinity),
  Enter: () => $("details").focus(),
};
const PAGE_KEYS = {
  j: () => move(1),
  k: () => move(-1),
  l: goIn,
  h: goOut,
  n: () => nextMatch(1),
  N: () => nextMatch(-1),
  p: toggleProblems,
  c: collapseAll,
  z: zoom,
  t: toggleTheme,
  "/": () => $("search").select(),
  "?": () => $("help").showModal(),
};

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing || $("help").open) return;
  const inSearch = event.target === $("search");
  if (event.key === "Escape") {
    if (!$("details").contains(event.target)) {
      $("search").value = "";
      applyFilters();
    }
    $("steps").focus();
  } else if (inSearch && (event.key === "Enter" || event.key === "ArrowDown")) {
    if (typing) applyFilters();
    $("steps").focus();
  } else {
    const inSteps = event.target === $("steps") || event.target === document.body;
    const command = !inSearch && ((inSteps && STEP_KEYS[event.key]) || PAGE_KEYS[event.key]);
    if (!command || !view.selected) return;
    command(view.selected);
  }
  event.preventDefault();
}

function onPress(event) {
  const step = view.rows[event.target.closest(".row")?.dataset.row];
  if (!step || event.button) return;
  if (event.target.matches(".twist")) collapse(step, !step.collapsed);
  else if (event.detail === 2) zoom(step);
  else select(step);
  $("steps").focus();
}

document.addEventListener("keydown", onKey);
$("steps").addEventListener("click", onPress);
$("steps").addEventListener("scroll", () => drawRows({ ifMoved: true }));
$("search").addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(applyFilters, 120);
});
$("problems").addEventListener("click", toggleProblems);
$("fold").addEventListener("click", collapseAll);
$("theme").addEventListener("click", toggleTheme);
$("keys").addEventListener("click", () => $("help").showModal());
new ResizeObserver(() => drawRows()).observe($("steps"));

showTotals();
drawAxis();
// The branches of a flow start folded, so that they can be compared.
for (const step of steps) step.collapsed = hasNote(step.above, ...FLOWS);
listRows();
select(steps.find((step) => hasNote(step, ...FLOWS)) ?? steps[0]);
$("steps").focus();
