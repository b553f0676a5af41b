// Lists the models, shows the chosen one's form, and sends what is typed in it.

import { asBody, asCurl, call, post } from "./api.js";
import { byId, counted, element } from "./dom.js";
import { copyCurl, showCurl, showHint, showReply, showWaiting } from "./output.js";
import { learnTask, tasksOf, titleOf } from "./tasks.js";

const TYPING_PAUSE_MS = 250;

const models = new Map(); // By the name that a request gives.
const forms = new Map(); // By task, so that one text can be tried on several models.
let task, timer, inFlight;

async function listModels() {
  const { json, error } = await call("/v1/models");
  const { data, failed } = error ? { data: [], failed: [] } : json;
  await Promise.all(data.map(learnTask));
  showFailures(failed);
  byId("listing-error").textContent = error;
  byId("no-listing").hidden = !error;
  byId("no-models").hidden = Boolean(error);
  byId("vacant").hidden = data.length > 0;
  byId("bench").hidden = !data.length;
  if (!data.length) return;
  offerModels(data);
  followAddress();
}

function showFailures(failed) {
  const item = ({ id, version, error }) =>
    element("li", {}, [element("b", {}, version ? `${id}@${version}` : id), `: ${error}`]);
  byId("failed").hidden = !failed.length;
  byId("failed").open = failed.length <= 3;
  byId("failed-count").textContent = `${counted(failed.length, "model")} failed to load`;
  byId("failed-list").replaceChildren(...failed.map(item));
}

function offerModels(entries) {
  const groups = new Map();
  models.clear();
  for (const model of entries) {
    const hasTwin = entries.some((other) => other !== model && other.id === model.id);
    const name = hasTwin ? `${model.id}@${model.version}` : model.id;
    const label = titleOf(model);
    if (!groups.has(label)) groups.set(label, element("optgroup", { label }));
    groups.get(label).append(new Option(name));
    models.set(name, model);
  }
  byId("model").replaceChildren(...groups.values());
}

/** `#NAME` chooses a model, so that a reload or a link keeps it. */
function followAddress() {
  const name = location.hash.slice(1);
  if (models.has(name)) byId("model").value = name;
  if (models.size) chooseModel();
}

function chooseModel() {
  const model = models.get(byId("model").value);
  const precision = model.recheck ? "int8, close calls in fp32" : model.precision;
  const facts = [titleOf(model), precision, `reads ${model.max_length} tokens at a time`];
  byId("facts").textContent = `${model.source}\n${facts.join(" · ")}`;
  const tasks = tasksOf(model);
  const first = tasks.includes(task) ? task : tasks[0];
  const choice = (offered) => {
    const radio = element("input", { type: "radio", name: "task", checked: offered === first });
    radio.onchange = () => chooseTask(offered);
    return element("label", {}, [radio, offered.title]);
  };
  byId("modes").replaceChildren(...(tasks.length > 1 ? tasks.map(choice) : []));
  chooseTask(first);
}

function chooseTask(chosen) {
  task = chosen;
  if (!forms.has(task)) forms.set(task, task.fields());
  byId("fields").replaceChildren(...Object.values(forms.get(task)).map((field) => field.node));
  showHint("Running…");
  run();
}

/** Whatever was asked before is out of date, and its reply is never shown. */
function supersede() {
  clearTimeout(timer);
  inFlight?.abort();
  showWaiting();
}

async function run() {
  supersede();
  const fields = Object.entries(forms.get(task));
  const [, empty] = fields.find(([, field]) => field.required && !field.read().length) ?? [];
  if (empty) return showHint(`Fill in “${empty.label}” to see a result.`);

  const name = byId("model").value;
  const model = models.get(name);
  const values = Object.fromEntries(fields.map(([key, field]) => [key, field.read()]));
  const request = { model: name, ...task.request(values) };
  const route = task.route ?? model.route;
  const body = asBody(request);
  showCurl(asCurl(route, body));

  inFlight = new AbortController();
  const { signal } = inFlight;
  const reply = await post(route, body, signal);
  if (!signal.aborted) showReply(reply, task.view, request, model);
}

byId("model").onchange = () => {
  history.replaceState(null, "", `#${byId("model").value}`);
  chooseModel();
};
byId("fields").oninput = () => {
  supersede();
  timer = setTimeout(run, TYPING_PAUSE_MS);
};
byId("form").onsubmit = (event) => {
  event.preventDefault();
  run();
};
byId("form").onkeydown = (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  run();
};
byId("copy").onclick = copyCurl;
byId("look-again").onclick = listModels;
window.onhashchange = followAddress;

listModels();
