// The result and the curl command. Each function replaces all that the one before it showed.

import { byId, counted, element } from "./dom.js";

const TEXTS = ["hint", "error", "headline", "truncated", "latency", "timing", "json"];

const duration = (milliseconds) => `${milliseconds.toFixed(milliseconds < 100 ? 1 : 0)} ms`;

function show(texts, parts = []) {
  for (const id of TEXTS) byId(id).textContent = texts[id] || "";
  byId("view").replaceChildren(element("div", {}, parts));
  byId("reply").hidden = !texts.json;
  byId("result").ariaBusy = "false";
}

export function showHint(hint) {
  show({ hint });
  byId("call").hidden = true;
}

/** What is on show stays, dimmed, so that the page does not jump with every key. */
export function showWaiting() {
  byId("result").ariaBusy = "true";
}

export function showCurl(command) {
  byId("curl").textContent = command;
  byId("copy").textContent = "Copy";
  byId("call").hidden = false;
  // This also lays a long text out now, and not while the round trip is being timed.
  byId("curl").scrollTop = 0;
}

export function showReply({ json, error, milliseconds, stages }, view, request, model) {
  const always = {
    latency: milliseconds !== undefined && `${duration(milliseconds)} round trip`,
    json: JSON.stringify(json, null, 2),
  };
  if (error) return show({ ...always, error });
  const { headline, parts } = view(json.results, request, model);
  const truncated =
    json.results.some((result) => result.truncated) &&
    "Truncated: the input is too long for this model, which did not read all of it.";
  const timing = [
    `${json.model}@${json.version}`,
    counted(json.usage.tokens, "token"),
    ...stages.map(([name, spent]) => `${name} ${duration(spent)}`.replaceAll(" ", "\u00a0")),
  ].join(" · ");
  show({ ...always, headline, truncated, timing }, parts);
  scrollToFirstMark();
}

/** Within a long passage only. The page itself stays where the user is typing. */
function scrollToFirstMark() {
  const mark = byId("view").querySelector("mark");
  if (mark) mark.parentNode.scrollTop = mark.offsetTop - mark.parentNode.clientHeight / 2;
}

export function copyCurl() {
  // navigator.clipboard is missing over plain HTTP, which is how most servers are reached.
  getSelection().selectAllChildren(byId("curl"));
  const copied = document.execCommand("copy");
  byId("copy").textContent = copied ? "Copied" : "Selected";
  if (copied) getSelection().removeAllRanges();
}
