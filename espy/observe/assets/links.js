// The steps behind what a flow's note tells of. The note gives their ids.

/** For each flow that adopts one of its samples: the field of its note that lists them. */
const SAMPLES_IN = new Map([["vote", "ballots"], ["best_of", "samples"], ["refine", "tries"], ["cascade", "steps"]]);
const FLOWS = ["search", ...SAMPLES_IN.keys()];

/** The note's samples, each with the `step` that ran it and the `judge` that gave its verdict. An older vote lists none. */
function samplesOf(note) {
  const data = valueOf(note.data);
  const listed = data?.[SAMPLES_IN.get(note.name)];
  if (!Array.isArray(listed) || !listed.every(isObject)) return [];
  return listed.map((sample, place) => ({
    ...sample,
    step: stepsById.get(sample.step),
    judge: stepsById.get(sample.judged_in),
    adopted: place === data.adopted,
  }));
}

/** What became of a sample, as a badge's class and text. */
function fateOf(sample) {
  if (sample.adopted) return ["winner", "adopted"];
  if (sample.error) return sample.answer == null ? ["error", "failed"] : ["denied", "left out"];
  if (sample.abstained) return ["denied", "abstained"];
  return sample.accepted === false || sample.feedback ? ["denied", "rejected"] : null;
}

/** Give a search's nodes the steps that `proposed` them, `scored` them and `expanded` them. */
function linkNodes(nodes) {
  for (const node of nodes) {
    node.proposed = stepsById.get(node.proposed_in);
    node.scored = stepsById.get(node.scored_in);
    node.expanded = stepsById.get(node.expanded_in);
  }
}

for (const step of steps) {
  for (const note of step.notes) {
    if (note.name === "search") {
      for (const node of listOf(valueOf(note.data)?.nodes)) {
        for (const id of [node?.scored_in, node?.expanded_in]) if (stepsById.has(id)) stepsById.get(id).node ??= node;
      }
    }
    if (!SAMPLES_IN.has(note.name)) continue;
    note.samples = samplesOf(note);
    const labels = toldApart(note.samples.map((sample) => asText(sample.answer)));
    note.samples.forEach((sample, place) => {
      sample.label = labels[place];
      if (sample.step) sample.step.sample = sample;
      if (sample.judge) sample.judge.judges = sample;
    });
  }
}
