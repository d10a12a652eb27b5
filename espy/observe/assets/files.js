// A workspace: the patch of each attempt, and the output of its check.

const patches = new Map(); // By the id of a snapshot.
for (const step of steps) {
  for (const note of step.notes) if (note.name === "patch") patches.set(valueOf(note.data)?.snapshot, valueOf(note.data)?.patch);
}

/** The notes of this name in a step and the steps inside it, oldest first. Other samples and their judges are left out. */
function notesIn(step, name) {
  const inside = step ? [step] : [];
  for (const each of inside) for (const child of each.children) if (!child.sample && !child.judges && !child.node) inside.push(child);
  const notes = inside.flatMap((each) => each.notes).filter((note) => note.name === name);
  return notes.sort((a, b) => a.time - b.time).map((note) => valueOf(note.data));
}

/** The patch of the files that a step ended with, if it changed them. The state says which snapshot those are. */
function patchOf(step) {
  const snapshots = new Map();
  for (const change of notesIn(step, "state")) {
    for (const [key, value] of Object.entries(change?.changed ?? {})) if (key.startsWith("espy.workspace")) snapshots.set(key, value);
    for (const key of listOf(change?.removed)) snapshots.delete(key);
  }
  return [...snapshots.values()].map((id) => asText(patches.get(id) ?? "")).join("");
}

const MOST_PATCH_LINES = 400;

function patchView(patch, open = true) {
  const lines = asText(patch).replace(/\n$/, "").split("\n");
  let inHunk = false;
  const kinds = lines.map((line) => {
    if (line.startsWith("diff --git ")) inHunk = false;
    else if (line.startsWith("@@")) inHunk = true;
    if (!inHunk) return line.startsWith("diff --git ") ? "file" : "about";
    return { "+": "added", "-": "removed", "@": "about" }[line[0]] ?? "";
  });
  const count = (kind) => kinds.filter((each) => each === kind).length;
  const shown = lines.slice(0, MOST_PATCH_LINES).map((line, place) => el(`div.${kinds[place]}`, marked(line || " ")));
  const rest = lines.length > MOST_PATCH_LINES && textBlock(lines.slice(MOST_PATCH_LINES).join("\n"));
  const summary = el("summary", el("b", "Patch"), el("small", `${plural(count("file"), "file")}, +${count("added")} −${count("removed")}`));
  return el("details.files", { open: open ? "" : null }, summary, el("div.text.code.patch", shown, rest));
}

function commandView({ command, status, output }, open = true) {
  const badge = el(`span.badge.${status === 0 ? "winner" : "error"}`, status === 0 ? "passed" : `status ${oneLine(status)}`);
  const summary = el("summary", el("b.code", marked(oneLine(command))), badge);
  return el("details.files", { open: open ? "" : null }, summary, el("div.code", output ? textBlock(output) : el("p.aside", "No output")));
}

/** A sample's patch and the commands of its check. Those of the adopted one start open. */
function attemptView(sample) {
  const patch = patchOf(sample.step);
  const commands = notesIn(sample.judge, "command").filter(isObject);
  if (!patch && !commands.length) return null;
  const files = patch ? patchView(patch, sample.adopted) : el("p.aside", "It changed no file.");
  return el("div.attempt", files, commands.map((command) => commandView(command, sample.adopted)));
}
