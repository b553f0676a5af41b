// The result and the curl command. Each function replaces all that the one before it showed.

import { answeredBy, stagesOf } from "./api.js";
import { byId, counted, element } from "./dom.js";

const TEXTS = ["hint", "error", "headline", "truncated", "latency", "timing", "json"];
const UNKNOWN_IN_SIGHT = 8;

const duration = (milliseconds) => `${milliseconds.toFixed(milliseconds < 100 ? 1 : 0)} ms`;

function show(texts, parts = [], unknown = []) {
  for (const id of TEXTS) {
    // A screen reader would repeat an alert that is written again.
    if (byId(id).textContent !== (texts[id] || "")) byId(id).textContent = texts[id] || "";
  }
  byId("unknown").replaceChildren(...unknown);
  byId("view").replaceChildren(element("div", {}, parts));
  byId("reply").hidden = !texts.json;
  byId("result").ariaBusy = "false";
}

/** A `hint` or an `error`, and no command. */
export function showNoRequest(texts) {
  show(texts);
  byId("call").hidden = true;
}

/** What is on show stays, dimmed, so that the page does not jump with every key. */
export function showBusy() {
  byId("result").ariaBusy = "true";
}

/** After a while it goes, as it would be taken for the answer to the new text. */
export function showWaiting(hint) {
  show({ hint });
  showBusy();
}

export function showCurl(command) {
  byId("curl").textContent = command;
  byId("copy").textContent = "Copy";
  byId("call").hidden = false;
  // This also lays a long text out now, and not while the round trip is being timed.
  byId("curl").scrollTop = 0;
}

export function showReply(reply, { task, request, model, unknown, lookedUp, mistake }) {
  const { json, error, headers, milliseconds } = reply;
  const always = {
    latency: milliseconds !== undefined && `${duration(milliseconds)} round trip`,
    json: JSON.stringify(json, null, 2),
  };
  const hint = mistake && `Correct “${mistake.field.label}” to see a result.`;
  if (hint) return show({ ...always, hint });
  if (error) return show({ ...always, error });
  const given = Object.entries(request).filter(([, value]) => value !== undefined);
  const inEffect = { ...model.defaults, ...Object.fromEntries(given) };
  const { headline, parts } = task.view(json.results, inEffect, model, lookedUp);
  // Rerank has Cohere's shape, which keeps these two elsewhere.
  const tokens = json.usage?.tokens ?? json.meta.tokens.input_tokens;
  const truncated =
    (headers.has("X-Berth-Truncated") || json.results.some((result) => result.truncated)) &&
    "Truncated: the input is too long for this model, which did not read all of it.";
  const stage = ([name, spent]) => `${name} ${duration(spent)}`.replaceAll(" ", "\u00a0");
  const timing = [answeredBy(reply), counted(tokens, "token"), ...stagesOf(reply).map(stage)]
    .filter(Boolean)
    .join(" · ");
  show({ ...always, headline, truncated, timing }, parts, unknownNotice(unknown));
  scrollToMarks();
}

function unknownNotice({ words, error }) {
  if (error) return [`Not checked for words that the model cannot read. ${error}`];
  if (!words.length) return [];
  const marks = words
    .slice(0, UNKNOWN_IN_SIGHT)
    .flatMap((word) => [" ", element("mark", {}, word)]);
  const rest = words.length - UNKNOWN_IN_SIGHT;
  return ["The model could not read", ...marks, rest > 0 ? ` and ${rest} more.` : "."];
}

/** Within a long passage only. The page itself stays where the user is typing. */
function scrollToMarks() {
  for (const passage of byId("view").querySelectorAll(".passage")) {
    const mark = passage.querySelector(".key") ?? passage.querySelector("mark");
    if (mark) passage.scrollTop = mark.offsetTop - (passage.clientHeight - mark.offsetHeight) / 2;
  }
}

export function copyCurl() {
  // navigator.clipboard is missing over plain HTTP, which is how most servers are reached.
  getSelection().selectAllChildren(byId("curl"));
  const copied = document.execCommand("copy");
  byId("copy").textContent = copied ? "Copied" : "Selected";
  if (copied) getSelection().removeAllRanges();
}
