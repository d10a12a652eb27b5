// The page: which thread is open, keeping it up to date, and the controls.

const IDLE_MS = 1500;
const BUSY_MS = 400;
const readThreads = cachedReader();
const readThread = cachedReader();
const choice = kept("choice", { agent: null, triggers: [] });
const emptyThread = (id) => ({ id, messages: [], pending: [] });

let agents = null; // Each agent's name, with its triggers.
let listed = [];
let thread = emptyThread("");
let trouble = null; // Why the server could not be read.
let isOwnerKnown = false; // Until the server has said who the user is, no kept text is shown.
let isFollowing = true;
let lastScroll = 0;
let takesChoice = true; // Whether the agent and triggers are still to be set from the open thread.

const offeredTriggers = () => agents?.get(choice.get().agent) ?? [];
const model = () => [choice.get().agent, ...offeredTriggers().filter((each) => choice.get().triggers.includes(each))].join("+");
const isWorking = () => Boolean(thread.running || streamsOf(thread.id).length);

// Reading

async function readAgents() {
  const { data } = await (await request("GET", "v1/models")).json();
  agents = new Map();
  for (const [name, trigger] of data.map(({ id }) => id.split("+"))) agents.set(name, trigger ? [...agents.get(name), trigger] : []);
  if (!agents.has(choice.get().agent)) choice.set({ agent: data[0].id, triggers: [] });
}

async function read() {
  const { id } = thread;
  const ended = sentTo(id).filter((message) => !isStreaming(message));
  try {
    if (!agents || trouble) await readAgents(); // A server that has restarted may have other agents.
    const before = listed.find((each) => each.id === id);
    const { user, threads } = await readThreads("threads");
    belongTo(user);
    isOwnerKnown = true;
    listed = threads;
    const entry = listed.find((each) => each.id === id);
    const isCurrent = thread.isRead && entry === before && !thread.running && !ended.length;
    const latest = !entry ? emptyThread(id) : isCurrent ? thread : await readThread(threadPath(id));
    trouble = null;
    if (id !== thread.id) return;
    thread = { ...latest, isRead: true };
    if (takesChoice && agents.has(thread.agent)) choice.set({ agent: thread.agent, triggers: thread.triggers });
    takesChoice = false;
    settle(ended, thread);
  } catch (error) {
    // A thread may go between the two requests. The next reading then finds it gone from the list.
    if (error.status !== 404) trouble = error instanceof Failure ? error : new Failure("The server cannot be reached.");
  }
}

let reading = Promise.resolve();
/** Read the server and draw. Readings take turns, so an older one never overwrites a newer. */
const refresh = () => (reading = reading.then(read).then(drawSoon));

async function keepReading() {
  for (;;) {
    await refresh();
    await new Promise((wake) => setTimeout(wake, isWorking() && !trouble ? BUSY_MS : IDLE_MS));
    if (document.hidden) await new Promise((wake) => document.addEventListener("visibilitychange", wake, { once: true }));
  }
}

// Drawing

let frame = null;
function drawSoon() {
  frame ??= requestAnimationFrame(draw);
  if (isOwnerKnown && $("text").value !== draftOf(thread.id)) $("text").value = draftOf(thread.id);
}

function draw() {
  frame = null;
  const hadFocus = document.activeElement !== document.body;
  drawHeader();
  if (isOwnerKnown) drawThreads();
  if (isOwnerKnown) drawLog();
  drawFooter();
  if (isFollowing) $("scroller").scrollTop = $("scroller").scrollHeight;
  lastScroll = $("scroller").scrollTop;
  // What had the focus has gone, as a button does once it has done its work.
  if (hadFocus && (document.activeElement === document.body || !document.activeElement.offsetParent)) $("text").focus();
}

function drawHeader() {
  const names = [...(agents?.keys() ?? [])];
  showRows($("agent"), names.map((name) => ({ key: name, data: name, draw: () => el("option", { value: name }, name) })));
  $("agent").value = choice.get().agent;
  $("agent").hidden = !agents;
  const drawSwitch = ({ name, isOn }) => {
    const change = () => choose({ triggers: offeredTriggers().filter((each) => (each === name ? !isOn : choice.get().triggers.includes(each))) });
    return el("label", el("input", { type: "checkbox", role: "switch", checked: isOn ? "" : null, change }), name);
  };
  showRows($("triggers"), offeredTriggers().map((name) => ({ key: name, draw: drawSwitch, data: { name, isOn: choice.get().triggers.includes(name) } })));
}

function drawThreads() {
  const unsent = new Map([...Object.entries(drafts.get()), ...sent.get().map((message) => [message.thread, message.text])]);
  for (const { id } of [...listed, thread]) unsent.delete(id);
  const entries = [...[...unsent].map(([id, text]) => ({ id, title: oneLine(text), state: "draft" })), ...listed];
  const drawEntry = ({ id, title, state, isOpen }) =>
    el(
      "li",
      el("a", { href: `#${encodeURIComponent(id)}`, "aria-current": isOpen ? "page" : null, click: () => showMenu(false) }, title),
      state && el("span.badge.paused", state),
      el("button", { "aria-label": `Delete ${title}`, title: "Delete", click: () => remove(id, title) }, "×"),
    );
  const rowOf = ({ id, title, state, running, waiting }) => {
    const data = { id, title, state: state ?? (running ? "working" : waiting && "waiting"), isOpen: id === thread.id };
    return { key: id, draw: drawEntry, data };
  };
  showRows($("threads"), entries.map(rowOf));
  document.title = listed.find((each) => each.id === thread.id)?.title ?? "Chat";
}

function drawLog() {
  const decided = streamsOf(thread.id).map((stream) => stream.decided);
  const pending = thread.pending.filter((call) => !decided.includes(call.id));
  const rows = messageRows(withNews(thread), { pending, isWorking: isWorking() });
  for (const { id, metadata } of pending) rows.push({ key: id, data: metadata, draw: () => drawPending(metadata, (payload) => decide(id, payload)) });
  if (thread.unfinished && !isWorking()) {
    rows.push({ key: "unfinished", data: null, draw: () => el("p.continue", "The reply was not finished.", el("button", { click: goOn }, "Continue")) });
  }
  showRows($("log"), rows);
  $("log").ariaBusy = isWorking(); // A screen reader then reads a reply once, when it is whole.
}

function drawFooter() {
  const setText = (id, text) => $(id).textContent === text || ($(id).textContent = text);
  setText("status", isWorking() && !trouble ? "Working…" : "");
  const problem = problems.get(thread.id) ?? "";
  setText("problem", trouble && !problem.includes(trouble.message) ? `${trouble.message} ${problem}` : problem);
  $("stop").hidden = !isWorking();
  const asksAnew = trouble?.needsKey && $("key-form").hidden;
  $("key-form").hidden = !trouble?.needsKey;
  if (asksAnew) $("key").focus();
}

// Acting

const onChange = ({ hasEnded } = {}) => (hasEnded ? refresh() : drawSoon());
const threadsModel = () => (agents.has(thread.agent) ? [thread.agent, ...thread.triggers].join("+") : model());

function choose(changes) {
  choice.set({ ...choice.get(), ...changes });
  takesChoice = false;
  drawSoon();
}

function follow() {
  isFollowing = true;
  $("newest").hidden = true;
  $("text").focus();
  drawSoon();
}

/** The page follows the newest message until the reader leaves it, and again once they are back at it. */
function noteScroll({ byReader }) {
  const { scrollHeight, scrollTop, clientHeight } = $("scroller");
  isFollowing = scrollHeight - scrollTop - clientHeight < 4 || (isFollowing && !byReader);
  lastScroll = scrollTop;
  $("newest").hidden = isFollowing;
}

function submit(event) {
  event.preventDefault();
  const text = $("text").value.trim();
  if (!text) return;
  if (!agents) return void refresh();
  setDraft(thread.id, "");
  send(model(), thread.id, text, onChange);
  follow();
}

function decide(interruptId, payload) {
  if (streamsOf(thread.id).some((stream) => stream.decided === interruptId)) return;
  run(threadsModel(), thread.id, { resume: [{ interruptId, status: "resolved", payload }] }, onChange);
  follow();
}

/** The server takes a message that it already has as a request to finish its answer. */
function goOn() {
  const { id, role, content } = thread.messages.findLast((message) => message.role === "user");
  run(threadsModel(), thread.id, { messages: [{ id, role, content }] }, onChange);
  follow();
}

/** Make a request about a thread, which may have gone meanwhile. Returns whether it went through. */
async function change(method, path) {
  const failure = await request(method, path).then(() => null, (error) => (error.status === 404 ? null : error));
  if (failure) problems.set(thread.id, failure.message);
  refresh();
  return !failure;
}

function stop() {
  claim(thread);
  for (const message of sentTo(thread.id)) message.reason = "Stopped.";
  change("POST", `${threadPath(thread.id)}/stop`);
}

async function remove(id, title) {
  if (!confirm(`Delete “${title}”? This cannot be undone.`)) return;
  if (listed.some((each) => each.id === id) && !(await change("DELETE", threadPath(id)))) return;
  sentTo(id).forEach(forget);
  setDraft(id, "");
  if (id === thread.id) location.hash = newId();
  drawSoon();
}

function showMenu(isShown) {
  $("menu").ariaExpanded = isShown;
  if (!isShown) $("text").focus();
}

function openThread() {
  if (!location.hash.slice(1)) history.replaceState(null, "", `#${newId()}`);
  thread = emptyThread(new URLSearchParams(`id=${location.hash.slice(1)}`).get("id"));
  takesChoice = true;
  unfolded.clear();
  showMenu(false);
  follow();
  refresh();
}

function useKey(event) {
  event.preventDefault();
  apiKey.set($("key").value.trim().replace(/[^!-~]/g, "?")); // No key has other characters, and a header cannot.
  $("key").value = "";
  problems.clear();
  refresh();
}

$("composer").addEventListener("submit", submit);
$("text").addEventListener("input", () => setDraft(thread.id, $("text").value));
$("text").addEventListener("keydown", (event) => event.key === "Enter" && !event.shiftKey && !event.isComposing && submit(event));
$("key-form").addEventListener("submit", useKey);
$("agent").addEventListener("change", () => choose({ agent: $("agent").value }));
$("stop").addEventListener("click", stop);
$("new").addEventListener("click", () => (location.hash = newId()));
$("menu").addEventListener("click", () => showMenu($("menu").ariaExpanded !== "true"));
$("newest").addEventListener("click", follow);
$("scroller").addEventListener("scroll", () => noteScroll({ byReader: $("scroller").scrollTop < lastScroll }));
$("log").addEventListener("click", () => requestAnimationFrame(() => noteScroll({ byReader: true }))); // It may have opened a fold.
addEventListener("keydown", (event) => event.key === "Escape" && $("menu").ariaExpanded === "true" && showMenu(false));
addEventListener("hashchange", openThread);
new ResizeObserver(drawSoon).observe($("scroller"));
openThread();
keepReading();
