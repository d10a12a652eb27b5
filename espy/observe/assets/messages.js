// Showing a message. An evaluation's page uses this too.

const partsOf = (message) => (Array.isArray(message?.content) ? message.content : [message?.content ?? ""]);

function imageView(url) {
  // Only the trace's own bytes are drawn: loading a URL would tell its host who reads the page.
  return /^data:image\/(png|jpeg|gif|webp);base64,/.test(url)
    ? el("img", { src: url, alt: "An image in the message" })
    : el("p.aside", `Image, not loaded: ${oneLine(url)}`);
}

function partView(part) {
  if (!isObject(part)) return textBlock(part);
  if (!("file" in part)) return imageView(part.image);
  const url = asText(part.file);
  const where = url.startsWith("data:") ? asText(part.media_type) : `not loaded: ${oneLine(url)}`;
  return el("p.aside", marked(`File ${oneLine(asText(part.name))}, ${where}`));
}

function citationView(citation) {
  // A source is shown as text, never as a link, because a model's search chose it.
  const about = [citation?.title !== citation?.source && citation?.title, citation?.page && `page ${citation.page}`];
  const label = el("small", marked(about.filter(Boolean).map(asText).join(" · ")));
  return el("div.call", el("b", marked(asText(citation?.source))), label, citation?.text && textBlock(citation.text));
}

function logprobsView(pairs) {
  const lines = pairs.map((pair) => `${JSON.stringify(pair?.[0])} ${asText(pair?.[1])}`);
  return el("details.schema", el("summary", el("b", "Logprobs"), el("span", plural(pairs.length, "token"))), textBlock(lines.join("\n")));
}

function messageView(message) {
  const role = ["system", "user", "assistant", "tool"].includes(message?.role) ? message.role : "user";
  const parts = partsOf(message).filter((part) => part !== "");
  const calls = listOf(message?.tool_calls).map((call) =>
    el("div.call", el("b", marked(asText(call?.name))), el("small", marked(asText(call?.id))), textBlock(call?.malformed ?? call?.args)),
  );
  return el(
    `div.message.${role}.${message?.is_error ? "error" : ""}`,
    el("h4", role, el("small", marked([message?.name, message?.tool_call_id, message?.is_error && "error"].filter(Boolean).join(" · ")))),
    message?.reasoning && el("div.reasoning", textBlock(message.reasoning)),
    parts.map(partView),
    calls,
    listOf(message?.citations).map(citationView),
    listOf(message?.logprobs).length > 0 && logprobsView(message.logprobs),
    !parts.length && !calls.length && el("p.aside", "No text"),
  );
}
