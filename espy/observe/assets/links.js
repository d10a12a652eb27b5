// Finding the steps behind what a flow's note tells of. A note holds values as Python prints them, and a step as JSON.

const JUDGES = ["score", "weight", "check", "accept"];
/** For each flow that adopts one of its samples: the field of its note that lists them. */
const SAMPLES_IN = new Map([["vote", "ballots"], ["best_of", "samples"], ["refine", "tries"], ["cascade", "steps"]]);
const FLOWS = ["search", ...SAMPLES_IN.keys()];

/** The words and numbers of a value, which are the same in either notation. */
function gist(value) {
  const words = (each) =>
    Array.isArray(each) ? each.map(words).join(" ") : isObject(each) ? words(Object.entries(each)) : asText(each ?? "None");
  return words(value)
    .replace(/\\[nrt]|[\s\\"'()[\]{},:]+/g, " ")
    .replace(/(\d)\.0\b/g, "$1")
    .replace(/\b(True|False)\b/g, (word) => word.toLowerCase())
    .replace(/ +/g, " ")
    .trim();
}

/** The actions that ran for this note's flow. One step may run several flows in turn. */
function actionsFor(step, note) {
  const earlier = step.notes.slice(0, step.notes.indexOf(note)).findLast((each) => FLOWS.includes(each.name));
  return step.children.filter((child) => child.kind === "action" && child.time <= note.time && !(child.time < earlier?.time));
}

/** Take the first of `free` that passes the test out of it. */
function takeFirst(free, test) {
  const place = free.findIndex(test);
  return place < 0 ? undefined : free.splice(place, 1)[0];
}

/** The note's samples, each with the `step` that ran it, if that is found. An older vote lists none. */
function samplesOf(step, note) {
  const data = valueOf(note.data);
  const free = actionsFor(step, note).filter((child) => !JUDGES.includes(child.name));
  const listed = data?.[SAMPLES_IN.get(note.name)];
  if (!Array.isArray(listed) || !listed.every(isObject)) {
    const adopted = note.name === "vote" && free.find((child) => gist(valueOf(child.result)) === gist(data?.answer));
    return adopted ? [{ step: adopted, adopted: true, unlisted: true }] : [];
  }
  const samples = listed.map((sample, place) => ({ ...sample, step: undefined, adopted: place === data.adopted }));
  const gists = new Map(free.map((child) => [child, child.error ? null : gist(valueOf(child.result))]));
  // Forks may start in any order, so answers are matched first, and then what is left by its order.
  for (const sample of samples) {
    const wanted = sample.answer == null ? null : gist(sample.answer);
    sample.step = takeFirst(free, (child) => gists.get(child) === wanted);
  }
  const unmatched = samples.filter((sample) => !sample.step);
  if (unmatched.length === free.length) for (const sample of unmatched) sample.step = free.shift();
  return samples;
}

/** What became of a sample, as a badge's class and text. */
function fateOf(sample) {
  if (sample.adopted) return ["winner", "adopted"];
  if (sample.error) return sample.answer == null ? ["error", "failed"] : ["denied", "left out"];
  if (sample.abstained) return ["denied", "abstained"];
  return sample.accepted === false || sample.feedback ? ["denied", "rejected"] : null;
}

/** Give a search's nodes the steps that `proposed` them, `scored` them and `expanded` them. */
function linkNodes(nodes, step, note) {
  const byState = { propose: new Map(), evaluate: new Map() };
  for (const child of actionsFor(step, note)) {
    if (!Object.hasOwn(byState, child.name)) continue;
    const state = child.args === undefined ? "" : gist(valueOf(child.args));
    if (!byState[child.name].has(state)) byState[child.name].set(state, []);
    byState[child.name].get(state).push(child);
  }
  for (const node of nodes) {
    node.gist = gist(node.repr ?? node.state);
    node.expanded = byState.propose.get(node.gist) ?? [];
    node.scored = node.above && byState.evaluate.get(node.gist)?.[0];
    // An older note has no infinite score, but the step that gave one has.
    if (node.score == null && ["inf", "-inf"].includes(node.scored?.result)) node.score = node.scored.result;
  }
}

function proposerOf(node) {
  const candidates = node.above?.expanded ?? [];
  const gave = (step) => listOf(valueOf(step.result)).some((state) => gist(state) === node.gist);
  return candidates.find(gave) ?? candidates[0];
}

for (const step of steps) {
  for (const note of step.notes) {
    if (!SAMPLES_IN.has(note.name)) continue;
    note.samples = samplesOf(step, note);
    const labels = toldApart(note.samples.map((sample) => asText(sample.answer)));
    note.samples.forEach((sample, place) => {
      sample.label = labels[place];
      if (sample.step) sample.step.sample = sample;
    });
  }
}
