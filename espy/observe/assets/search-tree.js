// A tree-of-thought search, drawn from left to right.

const NODE = { height: 26, row: 32, gap: 36, narrowest: 130, widest: 320 };
const MANY_NODES = 120; // Past this, a node's weakest dead ends start folded.
const KEPT_ENDS = 2;

function isSearch(data) {
  return Array.isArray(data?.nodes) && data.nodes.length > 0 && data.nodes.every(isObject);
}

/** The nodes, parents first, each with its `children`, `depth` and `verdict`. */
function searchNodes(data) {
  const byId = new Map();
  const nodes = data.nodes.map((given) => {
    const node = { ...given, above: byId.get(given.parent), children: [] };
    node.depth = node.above ? node.above.depth + 1 : 0;
    node.verdict = node.error ? "failed" : node.pruned ? "pruned" : "kept";
    node.above?.children.push(node);
    byId.set(node.id, node);
    return node;
  });
  const best = byId.get(data.best);
  for (let node = best; node; node = node.above) node.verdict = "winning";
  return { nodes, best };
}

/** The children to draw: all that lead on, the best dead ends, and one stand-in for the rest. */
function shownChildren(node) {
  const ends = node.children.filter((child) => !child.children.length && child.verdict !== "winning");
  if (!node.folded || ends.length <= KEPT_ENDS + 1) return node.children;
  const strength = (end) => (Number.isFinite(end.score) ? end.score : -Number.MAX_VALUE);
  const hidden = new Set(ends.sort((a, b) => strength(b) - strength(a)).slice(KEPT_ENDS));
  const standIn = { hides: hidden.size, above: node, depth: node.depth + 1, children: [], verdict: "pruned" };
  return [...node.children.filter((child) => !hidden.has(child)), standIn];
}

/** Give each drawn node a `row`: as high as its column allows, and level with the middle of its children. */
function layOut(nodes) {
  const drawn = [];
  const free = []; // The first free row of each column.
  const todo = nodes.filter((node) => !node.above).map((node) => ({ node, enter: true })).reverse();
  while (todo.length) {
    const { node, enter } = todo.pop();
    if (enter) {
      node.shown = shownChildren(node);
      node.start = drawn.push(node);
      todo.push({ node });
      for (const child of node.shown.toReversed()) todo.push({ node: child, enter: true });
      continue;
    }
    const lowest = free[node.depth] ?? 0;
    const middle = node.shown.length ? (node.shown[0].row + node.shown.at(-1).row) / 2 : lowest;
    node.row = Math.max(lowest, middle);
    free[node.depth] = node.row + 1;
    for (const below of middle < lowest ? drawn.slice(node.start) : []) {
      below.row += lowest - middle;
      free[below.depth] = Math.max(free[below.depth], below.row + 1);
    }
    if (node.shown.length) free[node.depth + 1] += 0.3; // A little air between families.
  }
  return { drawn, columns: free.length, rows: drawn.reduce((most, node) => Math.max(most, node.row + 1), 0) };
}

const scoreText = (score) => (Number.isFinite(score) ? figures.format(score) : score == null ? "" : oneLine(score));

/** A state often repeats its parent's and adds a line, and only that line tells it from its siblings. */
function thoughtOf(node) {
  const [before, state] = [node.above?.state, node.state];
  if (typeof before === "string" && typeof state === "string" && state.startsWith(`${before}\n`)) {
    return state.slice(before.length + 1);
  }
  return state;
}

/** As wide as each column's text needs, but narrower, down to a point, if the tree then fits the room. */
function columnWidths(drawn, columns, room) {
  const needs = Array(columns).fill(70);
  const ruler = el("canvas").getContext("2d");
  ruler.font = `600 12px ${getComputedStyle(document.body).fontFamily}`;
  for (const node of drawn) {
    const { width } = ruler.measureText(oneLine(thoughtOf(node)) + (node.error ? "error" : scoreText(node.score)));
    needs[node.depth] = Math.max(needs[node.depth], Math.ceil(width) + 26);
  }
  const capped = (cap) => needs.map((need) => Math.min(need, cap));
  let cap = NODE.widest;
  while (cap > NODE.narrowest && capped(cap).reduce((sum, width) => sum + NODE.gap + width) > room) cap -= 5;
  return capped(cap);
}

function searchView(data) {
  const { nodes, best } = searchNodes(data);
  for (const node of nodes) node.folded = nodes.length > MANY_NODES;
  const canvas = el("div.canvas");
  const chosen = el("div.chosen", { "aria-live": "polite" });
  const count = (verdict) => nodes.filter((node) => node.verdict === verdict).length;

  function choose(node) {
    canvas.querySelector("[aria-current]")?.removeAttribute("aria-current");
    node.button?.setAttribute("aria-current", "true");
    const path = [];
    for (let each = node; each; each = each.above) path.push(each);
    const thoughts = path.reverse().map((each) => el("li", textBlock(thoughtOf(each)), el("b", scoreText(each.score))));
    chosen.replaceChildren(
      el("h4", node === best ? "Winning path" : `Path to this ${node.verdict} node`),
      el(`ol.path.${node.verdict}`, thoughts),
      node.error ? el("div.failure", textBlock(node.error)) : "",
    );
  }

  function nodeButton(node, place) {
    if (node.hides) {
      const unfold = () => {
        node.above.folded = false;
        draw();
        node.above.button.focus({ preventScroll: true });
      };
      return el("button.node.more", { style: place, click: unfold }, `${node.hides} more`);
    }
    const title = `${asText(node.state).slice(0, 1000)}\n${node.verdict}`;
    node.button = el(
      `button.node.${node.verdict}.${node === best ? "best" : ""}`,
      { style: place, title, click: () => choose(node) },
      el("span", marked(oneLine(thoughtOf(node)))),
      el("b", node.error ? "error" : scoreText(node.score)),
    );
    return node.button;
  }

  function draw() {
    const { drawn, columns, rows } = layOut(nodes);
    const widths = columnWidths(drawn, columns, $("details").clientWidth - 84);
    const lefts = [0];
    for (const width of widths) lefts.push(lefts.at(-1) + width + NODE.gap);
    const left = (node) => lefts[node.depth];
    const middle = (node) => node.row * NODE.row + NODE.height / 2;
    const curve = (node) => {
      const [from, to, bend] = [middle(node.above), middle(node), left(node) - NODE.gap / 2];
      return `M${left(node) - NODE.gap} ${from}C${bend} ${from} ${bend} ${to} ${left(node)} ${to}`;
    };
    const edges = ["pruned", "failed", "kept", "winning"].map((verdict) => {
      const children = drawn.filter((node) => node.above && node.verdict === verdict);
      return el(`path.${verdict}`, { d: children.map(curve).join("") });
    });
    const place = (node) => ({ left: `${left(node)}px`, top: `${node.row * NODE.row}px`, width: `${widths[node.depth]}px` });
    canvas.style.width = `${lefts.at(-1) - NODE.gap}px`;
    canvas.style.height = `${(rows - 1) * NODE.row + NODE.height}px`;
    const buttons = drawn.map((node) => nodeButton(node, place(node)));
    canvas.replaceChildren(el("svg", { "aria-hidden": "true" }, edges), el("div", buttons));
  }

  draw();
  if (best) choose(best);
  const summary = [oneLine(data.strategy), plural(nodes.length, "node"), data.stopped && `stopped: ${oneLine(data.stopped)}`];
  const key = ["winning", "kept", "pruned", "failed"].filter(count).map((verdict) => el(`li.${verdict}`, `${count(verdict)} ${verdict}`));
  return section(
    ["Search", el("small", summary.filter(Boolean).join(" · ")), el("ul.key", key)],
    el("div.search-tree", canvas),
    chosen,
  );
}
