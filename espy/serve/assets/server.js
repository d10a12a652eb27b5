// Talking to the server. Every address is relative, so the page works wherever the app is mounted.

/** A value that outlasts a reload, and ends with its tab. */
function kept(name, fallback) {
  const place = `espy ${location.pathname} ${name}`;
  let value = fallback;
  // A browser may forbid storage, or have no room for a long text. The value then lasts until a reload.
  try {
    value = JSON.parse(sessionStorage.getItem(place)) ?? fallback;
  } catch {}
  return {
    get: () => value,
    set(next) {
      value = next;
      try {
        sessionStorage.setItem(place, JSON.stringify(next));
      } catch {}
    },
  };
}

const apiKey = kept("key", "");
const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
const threadPath = (id) => `threads/${encodeURIComponent(id)}`;

/** JSON in which a long whole number, such as that of an account, keeps all of its digits. */
function parseExactly(text) {
  const isRounded = (value) => Number.isInteger(value) && !Number.isSafeInteger(value);
  return JSON.parse(text, (key, value, written) => (written && isRounded(value) ? JSON.rawJSON(written.source) : value));
}

/** A request that failed. Its message is written for a person. */
class Failure extends Error {
  constructor(message, response) {
    super(message);
    this.status = response?.status;
    this.needsKey = response?.status === 401 && response.headers.has("www-authenticate");
  }
}

async function request(method, path, { body, headers = {} } = {}) {
  if (apiKey.get()) headers.authorization = `Bearer ${apiKey.get()}`;
  if (body) headers["content-type"] = "application/json";
  const response = await fetch(path, { method, headers, body: JSON.stringify(body) }).catch(() => {
    throw new Failure("The server cannot be reached.");
  });
  if (response.ok || response.status === 304) return response;
  const error = (await response.json().catch(() => null))?.error;
  if (error?.code !== "invalid_api_key") throw new Failure(error?.message ?? `The server answered with the error ${response.status}.`, response);
  throw new Failure(apiKey.get() ? "That key is not right." : "This server needs its key.", response);
}

/** A function that gets JSON, and does not have the server send again what it sent the last time. */
function cachedReader() {
  let last = {};
  return async (path) => {
    const known = last.path === path && last.tag ? last : null;
    const response = await request("GET", path, { headers: known ? { "if-none-match": known.tag } : {} });
    last = response.status === 304 ? known : { path, tag: response.headers.get("etag"), data: parseExactly(await response.text()) };
    return last.data;
  };
}

/** Start a run, and give its AG-UI events as they come. */
async function* runEvents(model, input) {
  const response = await request("POST", `agui/${encodeURIComponent(model)}`, { body: { runId: newId(), messages: [], ...input } });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  try {
    for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
      const lines = (unread + chunk.value).split("\n");
      unread = lines.pop();
      for (const line of lines) if (line.startsWith("data: ")) yield JSON.parse(line.slice(6));
    }
  } finally {
    reader.cancel().catch(() => {}); // The run goes on without its client.
  }
}
