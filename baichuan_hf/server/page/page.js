// The conversation lives in localStorage, so it outlasts reloads and the server.
const $ = (id) => document.getElementById(id);
const STORE = "baichuan-hf chat";
const SETTINGS = ["system", "temperature", "limit"];
const NOTES = {
  length: "Cut off at the token limit.",
  unfinished: "This answer was interrupted.",
};

let messages = []; // {role, content}, and for an answer its finish reason
let answering = null; // the AbortController of the answer that is coming in

function save() {
  const settings = Object.fromEntries(SETTINGS.map((id) => [id, $(id).value]));
  try {
    localStorage.setItem(STORE, JSON.stringify({ messages, settings }));
  } catch {
    report("The browser cannot store this conversation, so a reload will lose its end.");
  }
}

function load() {
  const saved = JSON.parse(localStorage.getItem(STORE)) ?? { messages: [], settings: {} };
  for (const id of SETTINGS) $(id).value = saved.settings[id] ?? "";
  messages = saved.messages.filter((message) => message.content);
  $("chat").replaceChildren();
  for (const message of messages) show(message, addBubble(message));
}

function report(problem) {
  $("problem").textContent = problem;
  $("problem").hidden = !problem;
}

async function request(path, body, signal) {
  const key = sessionStorage.getItem("key");
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
    body: JSON.stringify(body),
    signal,
  });
  if (response.ok) return response;
  if (response.status === 401) $("sign-in").hidden = false;
  const reply = await response.json().catch(() => null);
  throw new Error(reply?.error?.message ?? `The server answered ${response.status}.`);
}

function explain(error) {
  return error instanceof TypeError ? "The server cannot be reached." : error.message;
}

function element(parent, tag, className, textContent = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent }));
}

function addBubble(message) {
  const article = element($("chat"), "article", message.role);
  const bubble = { article, text: element(article, "div", "text plain", message.content) };
  if (message.role === "assistant") {
    bubble.note = element(article, "div", "note");
    if (navigator.clipboard) {
      const copy = element(article, "button", "copy", "Copy");
      copy.onclick = () => navigator.clipboard.writeText(message.content);
    }
  }
  $("chat").scrollTop = $("chat").scrollHeight;
  return bubble;
}

// The server turns Markdown into safe HTML. Without it, the answer is shown as plain text.
async function show(message, bubble) {
  if (message.role !== "assistant") return;
  const isComingIn = answering && message === messages.at(-1);
  bubble.note.textContent = isComingIn ? "" : (NOTES[message.reason] ?? "");
  if (bubble.isRendering) return;
  bubble.isRendering = true;
  for (let shown; shown !== message.content; ) {
    shown = message.content;
    const reply = await request("markdown", { text: shown })
      .then((response) => response.json())
      .catch(() => null);
    const chat = $("chat");
    const wasAtEnd = chat.scrollHeight - chat.scrollTop - chat.clientHeight < 40;
    bubble.text.classList.toggle("plain", !reply);
    if (reply) bubble.text.innerHTML = reply.html;
    else bubble.text.textContent = shown;
    for (const link of bubble.text.querySelectorAll("a")) {
      Object.assign(link, { target: "_blank", rel: "noreferrer" });
    }
    if (wasAtEnd) chat.scrollTop = chat.scrollHeight;
    await new Promise((resolve) => setTimeout(resolve, 60));
  }
  bubble.isRendering = false;
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const events = (rest + part.value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      yield JSON.parse(event.slice("data: ".length));
    }
  }
  throw new Error("The connection to the server was lost.");
}

function chatRequest() {
  const number = (id) => ($(id).value === "" ? null : Number($(id).value));
  const system = $("system").value ? [{ role: "system", content: $("system").value }] : [];
  // The server drops the rounds that do not fit the context, but takes no more than 1 MiB.
  let recent = messages.map(({ role, content }) => ({ role, content }));
  while (recent.length > 2 && new Blob([JSON.stringify(recent)]).size > 900_000) recent.splice(0, 2);
  return {
    messages: [...system, ...recent],
    temperature: number("temperature"),
    max_tokens: number("limit"),
    truncation: "auto",
    stream: true,
  };
}

function setAnswering(controller) {
  answering = controller;
  $("send").hidden = Boolean(controller);
  $("stop").hidden = !controller;
  $("input").focus();
}

async function send(content) {
  const question = { role: "user", content };
  const answer = { role: "assistant", content: "", reason: "unfinished" };
  const conversation = messages;
  conversation.push(question);
  const body = chatRequest();
  conversation.push(answer);
  const bubbles = [question, answer].map(addBubble);
  report("");
  save();
  setAnswering(new AbortController());
  try {
    const response = await request("v1/chat/completions", body, answering.signal);
    for await (const chunk of chunksOf(response)) {
      if (chunk.error) throw new Error(chunk.error.message);
      answer.content += chunk.choices[0].delta.content;
      answer.reason = chunk.choices[0].finish_reason ?? answer.reason;
      show(answer, bubbles[1]);
      save();
    }
  } catch (error) {
    if (error.name !== "AbortError") report(explain(error));
  }
  setAnswering(null);
  if (conversation !== messages) return; // it was cleared
  if (answer.reason === "unfinished" && !answer.content) {
    // Nothing came, so the question goes back to where it can be changed and sent again.
    conversation.splice(-2);
    for (const { article } of bubbles) article.remove();
    $("input").value = [content, $("input").value].filter(Boolean).join("\n");
  } else {
    show(answer, bubbles[1]);
  }
  save();
}

async function connect() {
  try {
    const { data } = await (await request("v1/models")).json();
    document.title = $("title").textContent = data[0].id;
    $("sign-in").hidden = true;
    report("");
  } catch (error) {
    report(explain(error));
  }
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  const content = $("input").value;
  if (answering || !content.trim()) return;
  $("input").value = "";
  send(content);
};
$("input").onkeydown = (event) => {
  // An input method uses Enter to choose a word. Safari reports that only as key code 229.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  event.preventDefault();
  $("composer").requestSubmit();
};
$("stop").onclick = () => answering?.abort();
$("clear").onclick = () => {
  answering?.abort();
  messages = [];
  $("chat").replaceChildren();
  $("input").focus();
  report("");
  save();
};
$("show-settings").onclick = (event) => {
  $("settings").hidden = !$("settings").hidden;
  event.target.ariaExpanded = String(!$("settings").hidden);
};
$("settings").oninput = save;
$("sign-in").onsubmit = async (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value);
  await connect();
  if (!answering) load();
  $("input").focus();
};
window.onstorage = (event) => event.key === STORE && !answering && load(); // another tab wrote

load();
connect();
