// Keeps the page in step with the server's models and with the address.

import { get, hasKey, setKey } from "./api.js";
import { catchUp, showMissing, showModel } from "./bench.js";
import { byId, counted, element } from "./dom.js";
import { addressedName, findModel, hasModels, offerModels, setModels } from "./models.js";

const POLL_MS = 3000;

let timer;
let turn = 0; // Of several look-ups under way, only the last counts.
let wasAway = false;
let isLocked = false;

async function refresh() {
  clearTimeout(timer);
  const mine = ++turn;
  const listing = await get("/v1/models");
  if (!listing.error) await setModels(listing.json);
  if (mine !== turn) return;
  showListing(listing);
  // Asking again would only fill the server's count of refused requests.
  if (!isLocked) timer = setTimeout(() => document.hidden || refresh(), POLL_MS);
  if (!listing.error) {
    await followAddress();
    catchUp(wasAway);
  }
  wasAway = Boolean(listing.error);
}

function showListing({ json, error, needsKey = false }) {
  const isAway = error && !needsKey;
  byId("away").textContent = isAway ? `${error} Waiting for it…` : "";
  if (isAway) return;
  isLocked = needsKey;
  byId("locked").hidden = !isLocked;
  byId("no-models").hidden = isLocked || hasModels();
  if (isLocked) askForKey();
  showFailures(json.failed ?? []);
}

function askForKey() {
  byId("key-error").textContent = hasKey() ? "The server did not accept the key." : "";
  byId("bench").hidden = true;
  byId("key").focus();
  setKey("");
}

function showFailures(failed) {
  const item = ({ id, version, error }) =>
    element("li", {}, [element("b", {}, version ? `${id}@${version}` : id), `: ${error}`]);
  const items = failed.map(item);
  if (items.map((node) => node.textContent).join("") === byId("failed-list").textContent) return;
  byId("failed").hidden = !failed.length;
  byId("failed").open = failed.length <= 3;
  byId("failed-count").textContent = `${counted(failed.length, "model")} failed to load`;
  byId("failed-list").replaceChildren(...items);
}

async function followAddress() {
  const name = addressedName();
  const { model, error } = await findModel(name);
  if (isLocked || name !== addressedName()) return;
  byId("bench").hidden = !model && !hasModels();
  if (model) byId("no-models").hidden = true;
  offerModels(name, model);
  if (model) showModel(name, model);
  else showMissing(error);
}

byId("model").onchange = () => {
  byId("result").ariaBusy = "true";
  location.hash = byId("model").value;
};
byId("locked").onsubmit = (event) => {
  event.preventDefault();
  setKey(byId("key").value);
  byId("locked").reset();
  byId("key-error").textContent = "";
  isLocked = false;
  refresh();
};
window.onhashchange = followAddress;
document.onvisibilitychange = () => document.hidden || isLocked || refresh();

refresh();
