// A tree-of-thought search, drawn from left to right.

const NODE = { height: 26, row: 32, gap: 36, narrowest: 130, widest: 320 };
const MANY_NODES = 120; // Past this, a node's weakest dead ends start folded.
const KEPT_ENDS = 2;
const MOST_CALLS = 10; // Of those that proposed or scored a node.

function isSearch(data) {
  return Array.isArray(data?.nodes) && data.nodes.length > 0 && data.nodes.every(isObject);
}

/** The nodes, parents first, each with its `children`, `depth` and `verdict`. */
function searchNodes(data) {
  const byId = new Map();
  const nodes = data.nodes.map((given) => {
    const node = { ...given, score: given.score ?? given.infinite, above: byId.get(given.parent), children: [] };
    node.depth = node.above ? node.above.depth + 1 : 0;
    node.verdict = node.error ? "failed" : node.pruned ? "pruned" : "kept";
    node.above?.children.push(node);
    byId.set(node.id, node);
    return node;
  });
  const best = byId.get(data.best);
  // Only a search that was solved has a winner. Any other ends with the best that it found.
  for (let node = best; node; node = node.above) node.verdict = data.stopped === "solved" ? "winning" : "leading";
  linkNodes(nodes);
  const write = scoreWriter(nodes.map((node) => node.score));
  for (const node of nodes) node.scoreText = write(node.score);
  return { nodes, best };
}

const isOnBestPath = (node) => node.verdict === "winning" || node.verdict === "leading";
const isSought = (node) => Boolean(sought?.test([node.added == null ? thoughtOf(node) : node.state, node.scoreText, node.error ?? ""].map(asText).join("\n")));

/** The children to draw: all that lead on or are sought, the best dead ends, and one stand-in for the rest. */
function shownChildren(node) {
  const ends = node.children.filter((child) => !child.children.length && !isOnBestPath(child) && !isSought(child));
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

/** A state often repeats its parent's and adds a line, and only that line tells it from its siblings. */
function thoughtOf(node) {
  if (node.added != null) return node.added;
  const [before, state] = [node.above?.state, node.state];
  if (typeof before === "string" && typeof state === "string" && state.startsWith(`${before}\n`)) {
    return state.slice(before.length + 1);
  }
  return state;
}

/** As wide as each column's text needs, but narrower, down to a point, if the tree then fits the room. */
function columnWidths(drawn, columns, room) {
  const needs = Array(columns).fill(70);
  const least = Array(columns).fill(0); // A score is never cut short.
  const ruler = el("canvas").getContext("2d");
  ruler.font = `600 12px ${getComputedStyle(document.body).fontFamily}`;
  for (const node of drawn) {
    const score = ruler.measureText(node.error ? "error" : (node.scoreText ?? "")).width;
    const thought = ruler.measureText(oneLine(thoughtOf(node))).width;
    needs[node.depth] = Math.max(needs[node.depth], Math.ceil(thought + score) + 26);
    least[node.depth] = Math.max(least[node.depth], Math.ceil(score) + 70);
  }
  const capped = (cap) => needs.map((need, column) => Math.min(need, Math.max(cap, least[column])));
  let cap = NODE.widest;
  while (cap > NODE.narrowest && capped(cap).reduce((sum, width) => sum + NODE.gap + width) > room) cap -= 5;
  return capped(cap);
}

/** The model calls inside a step of a search, each with what it was asked and what it replied. */
function callsView(title, step) {
  if (!step) return null;
  const calls = [step];
  for (const each of calls) calls.push(...each.children);
  const asked = calls.filter((each) => each.kind === "model").sort((a, b) => a.time - b.time);
  const exchanges = asked.slice(0, MOST_CALLS).map((call) => [
    latestIds(call).map((id) => messageView(values.get(id))),
    call.reply ? messageView(valueOf(call.reply)) : call.error && el("div.failure", textBlock(valueOf(call.error).message)),
  ]);
  const link = el("button.link", { click: () => goTo(step) }, step.name);
  const about = asked.length ? plural(asked.length, "model call") : "no model call";
  const more = asked.length > MOST_CALLS && el("p.aside", `The other ${asked.length - MOST_CALLS} are inside its step.`);
  return el("div.calls", el("h4", title, link, el("small", about)), exchanges.flat(), more);
}

function searchView(data) {
  const { nodes, best } = searchNodes(data);
  for (const node of nodes) node.folded = nodes.length > MANY_NODES;
  const canvas = el("div.canvas");
  const frame = el("div.search-tree", canvas);
  const chosen = el("div.chosen");
  const count = (verdict) => nodes.filter((node) => node.verdict === verdict).length;

  function choose(node) {
    canvas.querySelector("[aria-current]")?.removeAttribute("aria-current");
    node.button?.setAttribute("aria-current", "true");
    const path = [];
    for (let each = node; each; each = each.above) path.push(each);
    const thoughts = path.reverse().map((each) => el("li", textBlock(thoughtOf(each)), el("b", each.scoreText)));
    const bestTitle = node.verdict === "winning" ? "Winning path" : "Best path found";
    chosen.replaceChildren(
      el("h4", { "aria-live": "polite" }, node === best ? bestTitle : `Path to this ${node.verdict} node`),
      el(`ol.path.${node.verdict}`, thoughts),
      node.error ? el("div.failure", textBlock(node.error)) : "",
      attemptView({ step: node.scored, judge: node.scored, adopted: true }) ?? "",
      callsView("Scored by", node.scored) ?? "",
      callsView("Proposed by", node.proposed) ?? "",
      (node.error && callsView("Expanded by", node.expanded)) || "",
    );
  }

  function center(node) {
    const { offsetLeft, offsetTop, offsetWidth } = node.button;
    frame.scrollTo(offsetLeft + 14 - (frame.clientWidth - offsetWidth) / 2, offsetTop + 14 - (frame.clientHeight - NODE.height) / 2);
  }

  /** Scroll so that what was chosen begins just below the tree, which sticks to the top of the pane. */
  function showChosen() {
    const pane = $("details");
    const { top } = chosen.getBoundingClientRect();
    const room = pane.getBoundingClientRect();
    const covered = top < frame.getBoundingClientRect().bottom - 1;
    if (covered || top > room.bottom - room.height / 3) pane.scrollTop += top - room.top - frame.offsetHeight;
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
    const click = () => {
      choose(node);
      showChosen();
    };
    const title = `${asText(node.state).slice(0, 1000)}\n${node.verdict}${node.finished ? ", finished" : ""}`;
    node.button = el(
      `button.node.${node.verdict}.${node === best ? "best" : ""}.${node.finished ? "finished" : ""}`,
      { style: place, title, click },
      el("span", marked(oneLine(thoughtOf(node)))),
      el("b", node.error ? "error" : node.scoreText),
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
    const edges = ["pruned", "failed", "kept", "leading", "winning"].map((verdict) => {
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
  const first = nodes.find(isSought) ?? best;
  if (first) {
    choose(first);
    whenShown.push(() => {
      center(first);
      first.button.scrollIntoView({ block: "nearest", inline: "nearest" });
    });
  }
  const summary = [oneLine(data.strategy), plural(nodes.length, "node")];
  const key = ["winning", "leading", "kept", "pruned", "failed"].filter(count).map((verdict) => el(`li.${verdict}`, `${count(verdict)} ${verdict}`));
  const finished = nodes.filter((node) => node.finished).length;
  if (finished) key.push(el("li.finished", `${finished} finished`));
  return section([...flowTitle("Search", summary, data.stopped), el("ul.key", key)], frame, chosen);
}
