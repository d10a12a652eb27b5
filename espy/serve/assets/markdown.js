// Markdown as elements. It never parses HTML, and it makes nothing that loads an address: an image becomes a link.

const DEEPEST = 8; // What is nested deeper stays text.
const FENCE = /^ {0,3}(`{3,}(?!.*`)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,80} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,3})(?:[-*+]|(\d{1,9})[.)]) /;
const NAMED = { "&amp;": "&", "&lt;": "<", "&gt;": ">", "&quot;": '"', "&nbsp;": "\u00a0" };
const TABLE_RULE = /^[ |:-]{3,}$/;

function markdown(text) {
  return el("div.markdown", blocksOf(text.replaceAll("\r", "").split("\n"), 0));
}

const codeBlock = (lines) => el("pre", { tabindex: 0 }, el("code", lines.join("\n").trimEnd()));

function blocksOf(lines, depth) {
  if (depth > DEEPEST) return [el("p", lines.join("\n"))];
  const blocks = [];
  let at = 0;

  /** Take lines for as long as they pass the test. */
  function take(test) {
    const start = at;
    while (at < lines.length && test(lines[at], at)) at += 1;
    return lines.slice(start, at);
  }

  const startsTable = (place) => lines[place].includes("|") && lines[place + 1]?.includes("|") && TABLE_RULE.test(lines[place + 1]);
  const startsBlock = (line, place) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(line)) || startsTable(place);

  function code() {
    const [opening, fence] = lines[at++].match(FENCE);
    const indent = new RegExp(`^ {0,${opening.length - fence.length}}`);
    const body = take((line) => !line.trim().startsWith(fence) || line.trim().replaceAll(fence[0], ""));
    at += 1;
    return codeBlock(body.map((line) => line.replace(indent, "")));
  }

  function list() {
    const [, , start] = lines[at].match(ITEM);
    const items = el(start ? "ol" : "ul", { start });
    for (let item; (item = lines[at]?.match(ITEM)) && !item[2] === !start; ) {
      const first = lines[at++].slice(item[0].length);
      const isIndented = (line) => line.startsWith(`${item[1]}  `) || line.startsWith("\t");
      const rest = take((line, place) => !line.trim() || isIndented(line) || (lines[place - 1].trim() && !startsBlock(line, place)));
      const indent = new RegExp(`^(?: {1,${item[0].length}}|\t)`);
      items.append(el("li", blocksOf([first, ...rest.map((line) => line.replace(indent, ""))], depth + 1)));
    }
    return items;
  }

  function table() {
    const head = lines[at];
    at += 2;
    const row = (line, tag) => {
      const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
      return el("tr", cells.map((cell) => el(tag, inline(cell.trim().replaceAll("\\|", "|"), depth))));
    };
    return el("table", row(head, "th"), take((line) => line.includes("|")).map((line) => row(line, "td")));
  }

  function block(line) {
    if (FENCE.test(line)) return code();
    if (line.trim() && line.startsWith("    ")) return codeBlock(take((each) => !each.trim() || each.startsWith("    ")).map((each) => each.slice(4)));
    if (QUOTE.test(line)) return el("blockquote", blocksOf(take((each) => QUOTE.test(each)).map((each) => each.replace(QUOTE, "")), depth + 1));
    if (ITEM.test(line) && !RULE.test(line)) return list();
    if (startsTable(at)) return table();
    at += 1;
    if (!line.trim()) return null;
    if (RULE.test(line)) return el("hr");
    const heading = line.match(HEADING);
    if (heading) return el(`h${Math.min(heading[1].length + 1, 4)}`, inline(heading[2], depth));
    const rest = take((each, place) => each.trim() && !startsBlock(each, place));
    return el("p", inline([line, ...rest].join("\n"), depth));
  }

  while (at < lines.length) blocks.push(block(lines[at]));
  return blocks;
}

// Each span has a limit on its length, so that a mark which is never closed costs little.
const SPAN = new RegExp(
  [
    /(?<formula>\\\(.{1,1000}?\\\)|\\\[[^]{1,1000}?\\\])/, // LaTeX is shown as it was written.
    /(?<named><br ?\/?>|&(?:amp|lt|gt|quot|nbsp);)/,
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<!`)(?<ticks>`{1,3})(?!`)(?<code>.{1,1000}?)\k<ticks>(?!`)/,
    /(?<image>!?)\[(?<label>[^[\]]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,200}")?\)/,
    /<(?<bracketed>https?:\/\/[^\s<>]{1,2000})>/,
    /(?<bare>https?:\/\/(?:[^\s<>()\u3000-\u303f\uff00-\uffef]|\([^\s<>()]{0,200}\)){1,2000}(?<![.,;:!?'"*_\]]))/,
    /\*\*\*(?![\s*])(?<both>[^*]{1,1000})\*\*\*/,
    /\*\*(?![\s*])(?<strong>.{1,1000}?)(?<!\s)\*\*(?!\*)/,
    /(?<!\w)__(?![\s_])(?<underlined>.{1,1000}?)(?<!\s)__(?!\w)/,
    /(?<![\w*])\*(?![\s*])(?<starred>.{1,1000}?)(?<![\s*])\*(?![\w*])/,
    /(?<!\w)_(?![\s_])(?<slanted>.{1,1000}?)(?<![\s_])_(?!\w)/,
    /~~(?![\s~])(?<struck>.{1,1000}?)~~/,
  ].map((pattern) => pattern.source).join("|"),
  "g",
);

function inline(text, depth) {
  if (depth > DEEPEST) return [text];
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(SPAN)) {
    nodes.push(text.slice(end, match.index), span(match.groups, (inner) => inline(inner, depth + 1)));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

function span(found, inner) {
  if (found.escaped || found.formula) return found.escaped ?? found.formula;
  if (found.named) return NAMED[found.named] ?? el("br");
  if (found.code) return el("code", found.code);
  if (found.target && found.image) return link(found.target, `Image: ${found.label || found.target}`);
  if (found.target) return link(found.target, inner(found.label || found.target));
  if (found.bracketed || found.bare) return link(found.bracketed ?? found.bare, found.bracketed ?? found.bare);
  if (found.both) return el("strong", el("em", inner(found.both)));
  if (found.strong || found.underlined) return el("strong", inner(found.strong ?? found.underlined));
  return found.struck ? el("del", inner(found.struck)) : el("em", inner(found.starred ?? found.slanted));
}

/** A link to a web page or a mail address. With any other target, it is only its label. */
function link(target, label) {
  if (!/^(https?:\/\/|mailto:)/i.test(target)) return el("span", label);
  return el("a", { href: target, title: target, target: "_blank", rel: "noopener noreferrer" }, label);
}
