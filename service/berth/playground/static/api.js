// Calls to the server, and the same calls as shell commands.

import { recall, remember } from "./saved.js";

const LOOKUP_TIMEOUT_MS = 5000;
const TRANSIENT_STATUSES = [429, 502, 503];

let key = recall("key") ?? "";

export const hasKey = () => Boolean(key);

export function setKey(given) {
  key = given.trim();
  remember("key", key);
}

// Below the page's own path, which a proxy may have put under a prefix.
const address = (route) => location.origin + location.pathname + route.slice(1);

// A header holds bytes, one to a character.
const asBytes = (text) =>
  Array.from(new TextEncoder().encode(text), (byte) => String.fromCharCode(byte)).join("");

export const authorizationOf = (key) => `Bearer ${asBytes(key)}`;

/**
 * Gives `{json, headers, milliseconds, error}`, and never throws. With an `error`, `needsKey` or
 * `isTransient` may say what would help, and `refusal` what is wrong with the request.
 */
async function call(route, { headers = {}, ...options }) {
  if (key) headers.Authorization = authorizationOf(key);
  const started = performance.now();
  let response, text;
  try {
    response = await fetch(address(route), { cache: "no-store", headers, ...options });
    text = await response.text();
  } catch ({ name }) {
    const fault = name === "TimeoutError" ? "does not answer" : "cannot be reached";
    return { error: `The server ${fault}.`, isTransient: true };
  }
  const reply = {
    headers: response.headers,
    milliseconds: performance.now() - started,
    isTransient: TRANSIENT_STATUSES.includes(response.status),
  };
  const failed = (cause) => ({ ...reply, error: `HTTP ${response.status}: ${cause}` });
  try {
    reply.json = JSON.parse(text);
  } catch {
    return failed("the reply is not JSON. It may come from a proxy.");
  }
  if (response.ok) return reply;
  const { error, message, code } = reply.json ?? {};
  const cause = String(error ?? message ?? response.statusText);
  const refusal = response.status === 422 ? cause : undefined;
  return { ...failed(cause), refusal, needsKey: code === "unauthorized" };
}

export const get = (route) => call(route, { signal: AbortSignal.timeout(LOOKUP_TIMEOUT_MS) });

export const post = (route, body, signal) =>
  call(route, { method: "POST", headers: { "Content-Type": "application/json" }, body, signal });

/** `NAME@VERSION`. Beside a canary, a name alone does not say which version will answer. */
export const answeredBy = (reply) => reply.headers?.get("X-Berth-Model");

export function stagesOf(reply) {
  const header = reply.headers.get("Server-Timing") ?? "";
  const stages = header.matchAll(/([\w-]+);dur=([\d.]+)/g);
  return Array.from(stages, ([, name, duration]) => [name, Number(duration)]);
}

/** Gives `{words, error}`: the words of `texts` that the model reads as an unknown token. */
export async function unknownWords(model, texts, signal) {
  const body = JSON.stringify({ model, inputs: texts });
  const { json, error } = await post("/v1/tokenize", body, signal);
  const found = error ? [] : json.results.flatMap((result) => result.unknown);
  return { words: [...new Set(found.map((word) => word.text))], error };
}

/** A map from token ids to their text, which is empty if the server does not say. */
export async function spellingsOf(model, ids, signal) {
  if (!ids.length) return new Map();
  const body = JSON.stringify({ ids: ids.map((id) => [id]), skip_special_tokens: false });
  const { json, error } = await post(`/models/${model}/decode`, body, signal);
  return new Map(error ? [] : ids.map((id, index) => [id, json[index]]));
}

/** JSON in which nothing is invisible, as a terminal or a clipboard may alter such characters. */
export function asBody(request) {
  const escaped = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return JSON.stringify(request, null, 2).replace(/(?![ \n])[\p{C}\p{Z}]/gu, (character) =>
    character.split("").map(escaped).join(""),
  );
}

/** A shell expands nothing in a quoted here-document, and sets no limit to its length. */
export function asCurl(route, body) {
  const lines = [
    `curl '${address(route).replaceAll("'", "%27")}'`,
    // Never the key itself: commands get pasted into chats and tickets.
    key && '-H "Authorization: Bearer $BERTH_API_KEY"',
    `-H 'Content-Type: application/json' -d @- <<'JSON'\n${body}\nJSON`,
  ];
  return lines.filter(Boolean).join(" \\\n  ");
}
