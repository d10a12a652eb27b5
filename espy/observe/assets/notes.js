// Notes: a vote and a search have views of their own, and any other is shown as its fields.

function noteView(note) {
  const data = valueOf(note.data);
  if (note.name === "vote" && isVote(data)) return voteView(data);
  if (note.name === "search" && isSearch(data)) return searchView(data);
  const fields = Object.entries(data ?? {}).map(([name, value]) => [marked(name), textBlock(value)]);
  return section(["Note: ", marked(note.name)], facts("dl.fields", fields));
}

function isVote(data) {
  return Array.isArray(data?.counts) && data.counts.every((pair) => Array.isArray(pair) && Number.isFinite(pair[1]));
}

function voteView({ answer, counts, samples, errors, stopped }) {
  const cast = counts.reduce((sum, [, count]) => sum + count, 0);
  const why = { confidence: "stopped early: the leader was clear", budget: "stopped: the budget ran out" };
  const summary = [
    plural(samples ?? cast, "sample"),
    errors && `${errors} failed`,
    stopped && (Object.hasOwn(why, stopped) ? why[stopped] : `stopped: ${asText(stopped)}`),
  ];
  const rows = counts.map(([text, count], place) =>
    el(
      place === 0 ? "li.winner" : "li",
      el("span.answer", { title: asText(text).slice(0, 1000) }, marked(oneLine(text))),
      el("span.track", el("i", { style: { width: `${(100 * count) / cast}%` } })),
      el("b", count),
      el("span.share", `${Math.round((100 * count) / (cast || 1))}%`),
    ),
  );
  // Samples are counted by their keys, and a key may be only a part of the answer.
  const whole = answer !== counts[0]?.[0] && facts("dl.fields", [["Answer", textBlock(answer)]]);
  return section(["Vote", el("small", summary.filter(Boolean).join(" · "))], el("ol.vote", rows), whole);
}
