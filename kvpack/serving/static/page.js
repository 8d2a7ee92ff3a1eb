// Text from documents, file names and the model enters the page only through append and textContent, so it stays text.
const $ = (id) => document.getElementById(id);
const SHOWN_CHARACTERS = 100000; // On each side of a passage.
let messages = [], running = null;

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}
const note = (...children) => make("p", { className: "note", dir: "auto" }, ...children);

function closing(dialog) {
  if (!dialog.open) {
    dialog.returnValue = "";
    dialog.showModal();
  }
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue), { once: true }));
}

async function call(route, body, signal) {
  for (;;) {
    const key = sessionStorage.getItem("key");
    const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
    const reply = await fetch(`v1/${route}`, { headers, signal, ...(body && { method: "POST", body: JSON.stringify(body) }) })
      .catch((error) => { throw signal?.aborted ? error : new Error("The server cannot be reached."); });
    if (reply.ok) return reply;
    if (reply.status !== 401) throw new Error((await reply.json().catch(() => null))?.error.message ?? reply.statusText);
    $("login-note").textContent = key ? "That key was not accepted." : "";
    await closing($("login"));
    sessionStorage.setItem("key", $("key").value.replace(/[^ -~]/g, "").trim());
  }
}

async function* chunksOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      yield JSON.parse(event.slice("data: ".length));
    }
  }
  throw new Error("The answer was cut off. Ask again.");
}

function link(name, label, place = {}) {
  const href = `#${new URLSearchParams({ document: name, ...place })}`;
  return make("a", { href, onclick: (event) => (event.preventDefault(), view(href)) }, label);
}

function cite({ model, quote, passage }) {
  const label = [model, passage.page && `page ${passage.page}`, passage.heading].filter(Boolean).join(", ");
  const rows = passage.text.replace(/^.*\|.*\n[ :|-]+\n/, ""); // A table's header may stand elsewhere in the document.
  return note(link(model, label, { page: passage.page ?? "", quote: rows }), quote ? ` “${quote}”` : "");
}

async function ask(question) {
  const text = make("p", { className: "text", dir: "auto" }), card = make("div", { className: "answer", ariaBusy: "true" }, text);
  const asked = [...messages, { role: "user", content: question }], own = (running = new AbortController());
  $("talk").append(make("p", { className: "question", dir: "auto" }, question), card);
  $("send").textContent = "Stop";
  $("send").formNoValidate = true;
  try {
    card.scrollIntoView(false);
    const reply = await call("chat/completions", { model: $("folder").value, messages: asked, stream: true }, own.signal);
    const answer = {};
    for await (const chunk of chunksOf(reply)) {
      if (chunk.error) throw new Error(chunk.error.message);
      text.append(chunk.choices[0].delta.content ?? "");
      card.scrollIntoView(false);
      Object.assign(answer, chunk);
    }
    if (!answer.no_match) messages = [...asked, { role: "assistant", content: text.textContent }];
    explain(card, answer);
    const button = make("button", { className: "plain", onclick: () => report(button, asked, text.textContent) }, "This is wrong");
    card.append(button);
  } catch (error) {
    card.classList.add(own.signal.aborted ? "declined" : "failed");
    card.append(make("strong", {}, own.signal.aborted ? "Stopped." : error.message));
  }
  card.ariaBusy = "false";
  card.scrollIntoView(false);
  running = null;
  $("send").textContent = "Ask";
  $("send").formNoValidate = false;
}

function explain(card, { no_match, nearest, unsupported, is_open, citations, sources, choices }) {
  const doubt = unsupported.length ? `Unsupported: what was read does not have ${unsupported.join(", ")}.`
    : is_open ? "The documents seem to leave this open, so the answer may be made up." : "";
  if (doubt) card.classList.add("doubtful");
  if (no_match) card.classList.add("declined");
  if (doubt || no_match) card.prepend(make("strong", {}, doubt || "No answer"));
  if (choices[0].finish_reason === "length") card.append(note("The answer was cut off."));
  card.append(...citations.map(cite));
  const others = citations.length ? [] : no_match ? nearest : sources;
  if (others.length) card.append(note(no_match ? "The nearest passages:" : "No passage could be cited. The model read:"));
  card.append(...others.map(({ model, passages: [passage] }) => (passage ? cite({ model, passage }) : note(link(model, model)))));
}

async function report(button, asked, answer) {
  $("right").form.reset();
  if ((await closing($("report"))) !== "keep") return;
  try {
    await call("feedback", { messages: asked, answer: answer || " ", right: $("right").value, is_open: $("is-open").checked });
    button.replaceWith(note("Kept in the server's file of wrong answers, which kvpack eval reads."));
    $("question").focus();
  } catch (error) {
    button.after(note(error.message));
  }
}

async function view(hash) {
  const { document: name, page, quote } = Object.fromEntries(new URLSearchParams(hash.slice(1)));
  if (!name) return;
  $("viewer-title").textContent = page ? `${name}, page ${page}` : name;
  $("original").hidden = true;
  try {
    const { text, pages, has_original } = await (await call(`document?${new URLSearchParams({ name })}`)).json();
    const from = pages[page - 1] ?? 0, found = quote ? [text.indexOf(quote, from), text.indexOf(quote)].find((at) => at >= 0) : from;
    const start = found ?? from, end = found === undefined ? start : start + (quote ?? "").length;
    $("text").replaceChildren(
      note(found === undefined ? "The document has changed, and no longer has this passage." : ""),
      start > SHOWN_CHARACTERS ? "… " : "", text.slice(Math.max(0, start - SHOWN_CHARACTERS), start),
      make("mark", {}, text.slice(start, end)),
      text.slice(end, end + SHOWN_CHARACTERS), text.length > end + SHOWN_CHARACTERS ? " …" : "",
    );
    const isPdf = /\.pdf$/i.test(name), textContent = isPdf ? "Open the original" : "Download the original";
    Object.assign($("original"), { hidden: !has_original, textContent, onclick: () => fetchOriginal(name, page, isPdf) });
  } catch (error) {
    $("text").replaceChildren(note(error.message));
  }
  if (!$("viewer").open) $("viewer").showModal();
  $("text").querySelector("mark")?.scrollIntoView({ block: "center" });
}

// A blob has the page's origin. So it is given a type that runs no script, whatever the file holds.
async function fetchOriginal(name, page, isPdf) {
  try {
    const bytes = await (await call(`original?${new URLSearchParams({ name })}`)).blob();
    const url = URL.createObjectURL(new Blob([bytes], { type: isPdf ? "application/pdf" : "application/octet-stream" }));
    const target = isPdf ? { href: `${url}#page=${Number(page) || 1}`, target: "_blank" } : { href: url, download: name.split("/").pop() };
    make("a", target).click();
  } catch (error) {
    $("viewer-title").textContent = error.message;
  }
}

async function refresh() {
  try {
    const { data, is_indexing } = await (await call("documents")).json();
    const count = (state) => data.filter((each) => each.state === state).length;
    const folders = data.filter((each) => each.parts).flatMap(({ name }) => [...name.matchAll("/")].map((at) => name.slice(0, at.index + 1)));
    for (const folder of new Set(folders)) {
      if (![...$("folder").options].some((each) => each.value === folder)) $("folder").add(new Option(folder, folder));
    }
    $("status").textContent = count("waiting") ? `Still to be read, and not searched yet: ${count("waiting")} of ${data.length} documents.`
      : is_indexing ? "Indexing is under way. Until it ends, a question should use the documents' own words."
      : data.length ? "" : "There are no documents yet.";
    $("totals").textContent = `${count("packed")} packed, ${count("read")} read, ${count("waiting")} waiting, ${count("failed")} failed. `
      + "A document that is read can be asked. Once it is packed, its answers come sooner.";
    if (JSON.stringify(data) !== refresh.shown) $("states").replaceChildren(...data.toSorted((a, b) => !a.cause - !b.cause).map(row));
    refresh.shown = JSON.stringify(data);
  } catch (error) {
    $("status").textContent = error.message;
  }
  setTimeout(refresh, document.hidden ? 60000 : 5000);
}

function row({ name, state, parts, packed_parts, cause }) {
  const detail = cause ? `: ${cause}` : packed_parts && packed_parts < parts ? `: ${packed_parts} of ${parts} parts` : "";
  return make("tr", {}, make("td", {}, parts ? link(name, name) : name), make("td", { className: state }, state + detail));
}

function restart() {
  running?.abort();
  messages = [];
  $("talk").replaceChildren($("talk").firstChild);
}

$("ask").onsubmit = (event) => {
  event.preventDefault();
  if (running) return running.abort();
  if ($("question").value.trim()) ask($("question").value.trim());
  $("question").value = "";
};
$("question").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) $("ask").requestSubmit();
};
$("restart").onclick = () => (restart(), $("question").focus());
$("show-documents").onclick = () => $("documents").showModal();
onhashchange = () => view(location.hash);
await refresh();
view(location.hash);
