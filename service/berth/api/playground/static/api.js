// Calls to the server, and the same calls as shell commands.

// Below the page's own path, which a proxy may have put under a prefix.
const address = (route) => location.origin + location.pathname + route.slice(1);

/** Gives `{json, error, milliseconds, stages}`. A failure is in `error`, and is never thrown. */
export async function call(route, options) {
  const started = performance.now();
  let response, text;
  try {
    response = await fetch(address(route), { cache: "no-store", ...options });
    text = await response.text();
  } catch {
    return { error: "The server cannot be reached. Check that it is running, and try again." };
  }
  const milliseconds = performance.now() - started;
  const status = `HTTP ${response.status}`;
  let json;
  try {
    json = JSON.parse(text);
  } catch {
    return { error: `${status}: the reply is not JSON. It may come from a proxy.`, milliseconds };
  }
  const error = response.ok ? null : `${status}: ${json?.error ?? response.statusText}`;
  return { json, error, milliseconds, stages: stagesOf(response) };
}

export const post = (route, body, signal) =>
  call(route, { method: "POST", headers: { "Content-Type": "application/json" }, body, signal });

function stagesOf(response) {
  const header = response.headers.get("Server-Timing") ?? "";
  const stages = header.matchAll(/([\w-]+);dur=([\d.]+)/g);
  return Array.from(stages, ([, name, duration]) => [name, Number(duration)]);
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
  const url = address(route).replaceAll("'", "%27");
  return `curl '${url}' \\\n  -H 'Content-Type: application/json' -d @- <<'JSON'\n${body}\nJSON`;
}
