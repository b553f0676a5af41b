// The models on offer, and the one that the address names.

import { get } from "./api.js";
import { byId, element } from "./dom.js";
import { learnTask, rankOf, titleOf } from "./tasks.js";

let models = new Map(); // The menu's entries, by the name that a request gives.
let serving = new Map(); // By `NAME@VERSION`.
let opening; // The name for an address that has none.
let offered; // What the menu holds.

const numbered = ({ id, version }) => `${id}@${version}`;

export const hasModels = () => models.size > 0;

/** Takes the reply of /v1/models. A name with several versions also offers each by number. */
export async function setModels({ data, not_live: notLive = [] }) {
  for (const entry of data) await learnTask(entry);
  serving = new Map(data.map((entry) => [numbered(entry), entry]));
  models = new Map();
  const entries = [...data, ...notLive];
  for (const id of new Set(entries.map((entry) => entry.id))) {
    const versions = entries.filter((entry) => entry.id === id);
    const live = versions.find((entry) => entry.role === "live");
    if (live) models.set(id, live);
    if (live && versions.length === 1) continue;
    for (const entry of versions.toSorted((a, b) => a.version - b.version)) {
      models.set(numbered(entry), entry);
    }
  }
  if (!models.has(opening)) opening = chooseOpening();
}

/** One that is in memory, since a visit should not push another out. Then by task. */
function chooseOpening() {
  const order = ([, a], [, b]) => b.loaded - a.loaded || rankOf(a) - rankOf(b);
  const described = [...models].filter(([name]) => listedModel(name));
  return described.sort(order)[0]?.[0] ?? [...models.keys()].at(-1);
}

/** `#NAME` chooses a model, so that a reload, a link or Back keeps it. */
export function addressedName() {
  const written = location.hash.slice(1);
  try {
    return decodeURIComponent(written) || opening;
  } catch {
    return written;
  }
}

/** The description of a version that serves. Of the others, the list has only the numbers. */
export const listedModel = (name) =>
  serving.get(models.has(name) ? numbered(models.get(name)) : name);

/** Gives `{model}` or `{error}`. The server knows more names than it describes in its list. */
export async function findModel(name) {
  if (!name || listedModel(name)) return { model: listedModel(name) };
  const { json, error, isTransient } = await get(`/v1/models/${encodeURIComponent(name)}`);
  if (error) return { error: isTransient ? error : `No such model: “${name}”.` };
  await learnTask(json);
  return { model: json };
}

export function roleOf({ role, share = 0 }) {
  const percent = share.toLocaleString("en", { style: "percent", maximumSignificantDigits: 3 });
  return share > 0 && share < 1 ? `${role}, ${percent}` : (role ?? "not live");
}

/** A version that is not live stands with the rest of its name. */
function groupOf({ id }) {
  const described = models.get(id) ?? [...serving.values()].find((entry) => entry.id === id);
  return described ? titleOf(described) : "No live version";
}

/** Fills the menu and selects `name`, or nothing if neither the list nor `model` describes it. */
export function offerModels(name, model) {
  const all = model ? new Map(models).set(name, model) : models;
  const rows = Array.from(all, ([value, entry]) => ({
    value,
    text: value.includes("@") ? `${value} (${roleOf(entry)})` : value,
    group: groupOf(entry),
  }));
  // Only on a change, as the menu may be open.
  const wanted = JSON.stringify([rows, name]);
  if (wanted === offered) return;
  offered = wanted;
  const groups = new Map();
  for (const { value, text, group } of rows) {
    if (!groups.has(group)) groups.set(group, element("optgroup", { label: group }));
    groups.get(group).append(new Option(text, value));
  }
  const none = element("option", { value: "", disabled: true }, "Choose a model");
  byId("model").replaceChildren(...(all.has(name) ? [] : [none]), ...groups.values());
  byId("model").value = all.has(name) ? name : "";
}
