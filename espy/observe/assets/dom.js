// Making elements and formatting values. Text from the trace only ever becomes text nodes.

const $ = (id) => document.getElementById(id);

/** `el("p.big", {title: "Hi"}, "text", child)`. Attributes are optional, and empty children are skipped. */
function el(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = ["svg", "path"].includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const name of classes) if (name) node.classList.add(name);
  if (children[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(children.shift())) {
      if (name === "style") Object.assign(node.style, value);
      else if (typeof value === "function") node.addEventListener(name, value);
      else if (value != null) node.setAttribute(name, value);
    }
  }
  for (const child of children.flat(2)) if (child || child === 0) node.append(child);
  return node;
}

const isObject = (value) => value != null && Object.getPrototypeOf(value) === Object.prototype;
const listOf = (value) => (Array.isArray(value) ? value : []);
const asText = (value) => (typeof value === "string" ? value : (JSON.stringify(value) ?? ""));
const oneLine = (value) => asText(value).slice(0, 200).trim().replace(/\s*\n\s*/g, " ↵ ");

/** A value laid out as JSON is, but with its strings unescaped, so that code and paths read as they were written. */
function readable(value, indent = "") {
  const inner = `${indent}  `;
  if (typeof value === "string") {
    if (!indent) return value;
    return value.includes("\n") ? `"""\n${inner}${value.replaceAll("\n", `\n${inner}`)}\n${indent}"""` : `"${value}"`;
  }
  if (!Array.isArray(value) && !isObject(value)) return asText(value);
  const [open, close] = Array.isArray(value) ? "[]" : "{}";
  const lines = Object.entries(value).map(([key, item]) => `${inner}${open === "{" ? `"${key}": ` : ""}${readable(item, inner)}`);
  return lines.length ? `${open}\n${lines.join(",\n")}\n${indent}${close}` : open + close;
}

/** A line for each text. Of texts that begin alike at length, it shows each place where one parts from the others. */
function toldApart(texts) {
  const sorted = [...new Set(texts)].sort();
  // How far each text is like the next. The least of these between two texts is how far those two are alike.
  const alike = sorted.slice(1).map((next, place) => {
    let length = 0;
    while (length < next.length && next[length] === sorted[place][length]) length += 1;
    return length;
  });
  const labels = new Map();
  sorted.forEach((text, place) => {
    const partings = new Set();
    for (const lengths of [alike.slice(0, place).reverse(), alike.slice(place)]) {
      let least = Infinity;
      for (const length of lengths) partings.add((least = Math.min(least, length)));
    }
    labels.set(text, excerpts(text, [...partings].sort((a, b) => a - b)));
  });
  return texts.map((text) => labels.get(text));
}

/** The text on one line, with only the words round these places if some come late. */
function excerpts(text, places) {
  if (!places.some((place) => place > 24)) return oneLine(text);
  let label = "";
  let shown = 0; // How far into the text the label has come.
  for (const place of places) {
    // Each starts a few characters early, at the start of a word if one is near.
    const from = Math.max(text.lastIndexOf(" ", place - 6) + 1, place - 14, shown);
    const to = Math.max(from, place + 1 + text.slice(place + 1, place + 12).search(/\s|$/));
    label += (from > shown ? "…" : "") + text.slice(from, to);
    shown = to;
  }
  return oneLine(label + text.slice(shown, shown + 200));
}

const thousands = new Intl.NumberFormat("en");
const figures = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const abridged = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const plural = (count, noun, ending = "s") => `${thousands.format(count)} ${noun}${count === 1 ? "" : ending}`;
const dollars = (cost) => `$${cost >= 1 ? cost.toFixed(2) : figures.format(cost)}`;

/** A function that writes these scores with the fewest digits that tell them apart, and rounds no whole number. */
function scoreWriter(scores) {
  const distinct = [...new Set(scores.filter(Number.isFinite))];
  const withDigits = (digits) => {
    const options = { maximumSignificantDigits: digits, maximumFractionDigits: 0, roundingPriority: "morePrecision" };
    const plain = new Intl.NumberFormat("en", options);
    const isExtreme = (score) => score !== 0 && (Math.abs(score) >= 1e15 || Math.abs(score) < 1e-6);
    return (score) => (isExtreme(score) ? Number(score.toPrecision(digits)).toExponential() : plain.format(score));
  };
  let digits = 3;
  while (digits < 17 && new Set(distinct.map(withDigits(digits))).size < distinct.length) digits += 1;
  const write = withDigits(digits);
  return (score) => (Number.isFinite(score) ? write(score) : score == null ? "" : oneLine(score).replace(/^(-?)inf$/, "$1∞"));
}

function timeSpan(seconds) {
  if (seconds < 0.9995) return `${seconds < 0.01 ? +(seconds * 1000).toFixed(1) : Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${figures.format(seconds)} s`;
  return seconds < 7200 ? `${figures.format(seconds / 60)} min` : `${figures.format(seconds / 3600)} h`;
}

/** What is being searched for, as a pattern. */
let sought = null;

/** The text, with what is sought marked. */
function marked(text) {
  return sought ? text.split(sought).map((piece, place) => (place % 2 ? el("mark", piece) : piece)) : [text];
}

/** Text or JSON. A long one shows its beginning, and the first match if that comes later. */
function textBlock(value) {
  const LIMIT = 3000;
  const text = readable(value);
  const block = el(typeof value === "string" ? "div.text" : "div.text.code");
  const found = sought ? text.search(sought) : -1;
  const shown = found < LIMIT - 100 ? text.slice(0, LIMIT) : `${text.slice(0, 500)}\n…\n${text.slice(found - 200, found + 500)}`;
  const showAll = () => {
    block.replaceChildren(el("span", marked(text)));
    keepFocusAt(block);
  };
  block.append(el("span", marked(shown)));
  if (shown !== text) block.append(el("button.more", { click: showAll }, `Show all ${plural(text.length, "character")}`));
  return block;
}

/** Put the keyboard's focus on what has taken the place of the button that had it. */
function keepFocusAt(node) {
  node.tabIndex = -1;
  node.focus({ preventScroll: true });
}

/** A list of `[term, value]`, without those that have no value. */
function facts(spec, pairs) {
  const given = pairs.filter(([, value]) => value || value === 0);
  return el(spec, given.map(([term, value]) => el("div", el("dt", term), el("dd", value))));
}

const section = (title, ...content) => el("section", el("h3", title), ...content);
