// Notes: each of espy's flows has a view of its own, and any other note is shown as its fields.

function noteView(note) {
  const data = valueOf(note.data);
  const samples = listOf(note.samples);
  if (note.name === "vote" && isVote(data)) return voteView(data, samples);
  if (note.name === "search" && isSearch(data)) return searchView(data);
  if (note.name === "best_of" && samples.length) return bestOfView(data, samples);
  if (note.name === "refine" && samples.length) return refineView(data, samples);
  if (note.name === "cascade" && samples.length) return cascadeView(data, samples);
  if (note.name === "patch" && isPatch(data)) return el("section", data.patch ? patchView(data.patch) : el("p.aside", "No file differs from the folder."));
  if (note.name === "command" && isCommand(data)) return el("section", commandView(data));
  const fields = Object.entries(data ?? {}).map(([name, value]) => [marked(name), textBlock(value)]);
  return section(["Note: ", marked(note.name)], facts("dl.fields", fields));
}

const isPatch = (data) => typeof data?.patch === "string" && "snapshot" in data;
const isCommand = (data) => typeof data?.output === "string" && "command" in data && "status" in data;

/** The texts that the view of a note shows. A search of the page must find these, and nothing that is hidden. */
function textsOfNote(note) {
  const data = valueOf(note.data);
  const scores = (values) => values.map(scoreWriter(values));
  if (note.name === "search" && isSearch(data)) {
    const nodes = searchNodes(data).nodes;
    const ofNodes = nodes.flatMap((node) => [node.state, node.scoreText, node.verdict, node.error, node.error && "error", node.finished && "finished"]);
    return [data.strategy, data.stopped, ...ofNodes];
  }
  const samples = listOf(note.samples);
  if (samples.length || (note.name === "vote" && isVote(data))) {
    const ofSamples = samples.flatMap((sample) => [sample.answer, sample.key, sample.feedback, sample.model, sample.error, fateOf(sample)?.[1]]);
    const weights = samples.map((sample) => sample.weight).filter((weight) => weight !== 1);
    const counted = listOf(data.counts).map((pair) => pair?.[0]);
    return [data.answer, STOPS.get(data.stopped), ...counted, ...ofSamples, ...scores(samples.map((sample) => sample.score)), ...scores(weights)];
  }
  if (note.name === "patch" && isPatch(data)) return [data.patch];
  if (note.name === "command" && isCommand(data)) return [data.command, data.output];
  return Object.entries(data ?? {}).flat();
}

const STOPS = new Map([
  ["confidence", "stopped early: the leader was clear"],
  ["enough", "stopped early: a score was high enough"],
  ["budget", "stopped: the budget ran out"],
]);

function flowTitle(title, summary, stopped) {
  const why = stopped && (STOPS.get(stopped) ?? `stopped: ${oneLine(stopped)}`);
  return [title, el("small", [...summary, why].filter(Boolean).join(" · "))];
}

function fateBadge(sample) {
  const fate = fateOf(sample);
  return fate && el(`span.badge.${fate[0]}`, marked(fate[1]));
}

/** A sample's name, as a button that goes to its step if it has one. */
function sampleLink(sample, name) {
  return sample.step ? el("button.link", { click: () => goTo(sample.step) }, name) : el("span.link", name);
}

const answerLabel = (text, label) => el("span.answer", { title: asText(text).slice(0, 1000) }, marked(label));
const bar = (share) => el("span.track", el("i", { style: { width: `${100 * share}%` } }));

/** One line of a table of samples. `cells` are two more of its columns. */
function sampleRow(sample, place, cells) {
  return el(
    sample.adopted ? "li.winner" : "li",
    sampleLink(sample, `#${place + 1}`),
    answerLabel(sample.answer, sample.answer == null ? "No answer" : sample.label),
    cells,
    el("span", fateBadge(sample)),
    sample.error && el("span.why", marked(oneLine(sample.error))),
    attemptView(sample),
  );
}

function isVote(data) {
  return Array.isArray(data?.counts) && data.counts.every((pair) => Array.isArray(pair) && Number.isFinite(pair[1]));
}

function voteView({ answer, counts, samples, errors, stopped }, ballots) {
  const cast = counts.reduce((sum, [, count]) => sum + count, 0) || 1;
  const labels = toldApart(counts.map(([text]) => asText(text)));
  const votes = scoreWriter(counts.map(([, count]) => count));
  const rows = counts.map(([text, count], place) =>
    el(
      place === 0 ? "li.winner" : "li",
      answerLabel(text, labels[place]),
      bar(count / cast),
      el("b", votes(count)),
      el("span.share", `${Math.round((100 * count) / cast)}%`),
    ),
  );
  // Samples are counted by their keys, and a key may be only a part of the answer.
  const whole = (answer !== counts[0]?.[0] || labels[0] !== answer) && facts("dl.fields", [["Answer", textBlock(answer)]]);
  const weighted = ballots.some((ballot) => ballot.weight != null && ballot.weight !== 1);
  const weight = scoreWriter(ballots.map((ballot) => ballot.weight));
  const keyLabels = new Map(counts.map(([text], place) => [text, labels[place]]));
  const ballotRows = ballots.map((ballot, place) => {
    const key = ballot.key != null && ballot.key !== ballot.answer && (keyLabels.get(ballot.key) ?? oneLine(ballot.key));
    const cells = [el("span.answer.share", key && ["counts as ", marked(key)]), el("b", weighted && weight(ballot.weight))];
    return sampleRow(ballot, place, cells);
  });
  const abstained = ballots.filter((ballot) => ballot.abstained).length;
  const summary = [plural(ballots.length || (samples ?? cast), "sample"), weighted && "weighted"];
  summary.push(abstained && `${abstained} abstained`, errors && `${errors} failed`);
  return section(
    flowTitle("Vote", summary, stopped),
    el("ol.vote", rows),
    whole,
    ballots.length > 0 && el("ol.samples.ballots", ballotRows),
  );
}

function bestOfView({ stopped }, samples) {
  const scores = samples.map((sample) => sample.score);
  const finite = scores.filter(Number.isFinite);
  const low = finite.reduce((least, score) => Math.min(least, score), 0);
  const high = finite.reduce((most, score) => Math.max(most, score), 0);
  const share = (score) => (Number.isFinite(score) ? (score - low) / (high - low || 1) : Number(score === "inf"));
  const written = scoreWriter(scores);
  const rows = samples.map((sample, place) => sampleRow(sample, place, [bar(share(sample.score)), el("b", marked(written(sample.score)))]));
  const answer = samples.find((sample) => sample.adopted)?.answer;
  const whole = answer && facts("dl.fields", [["Answer", textBlock(answer)]]);
  return section(flowTitle(`Best of ${samples.length}`, ["by score"], stopped), whole, el("ol.samples", rows));
}

/** One of several tries that were made in turn, with its whole answer. */
function tryView(sample, name, ...after) {
  const { step } = sample;
  const measured = step && [step.end !== undefined && timeSpan(step.duration), step.usage.cost > 0 && costText(step.usage)];
  return el(
    sample.adopted ? "li.winner" : "li",
    el("h4", sampleLink(sample, name), fateBadge(sample), el("small", listOf(measured).filter(Boolean).join(" · "))),
    sample.answer != null && textBlock(sample.answer),
    sample.error && el("div.failure", textBlock(sample.error)),
    attemptView(sample),
    after,
  );
}

function refineView({ passed, stopped }, tries) {
  const views = tries.map((each, place) => {
    const feedback = each.feedback && el("div.feedback", el("b", "Feedback"), textBlock(each.feedback));
    return tryView(each, `Try ${place + 1}`, feedback);
  });
  const summary = [tries.length === 1 ? "1 try" : `${tries.length} tries`, passed ? "passed the check" : "none passed the check"];
  return section(flowTitle("Refine", summary, stopped), el(passed ? "ol.tries" : "ol.tries.unmet", views));
}

function cascadeView({ stopped }, tries) {
  const views = tries.map((each) => {
    const unchecked = each.adopted && each.accepted == null && el("p.aside", "The last model's result stands unchecked.");
    return tryView(each, marked(oneLine(each.model)), unchecked);
  });
  const unmet = !tries.some((each) => each.adopted && each.accepted !== false);
  return section(flowTitle("Cascade", [`${plural(tries.length, "model")} tried`], stopped), el(unmet ? "ol.tries.unmet" : "ol.tries", views));
}
