// Shows a model's form, and sends what is typed in it.

import { answeredBy, asBody, asCurl, post, unknownWords } from "./api.js";
import { byId, element } from "./dom.js";
import { formOf } from "./form.js";
import { mistakeIn } from "./mistakes.js";
import { findModel, listedModel, roleOf } from "./models.js";
import { copyCurl, showBusy, showCurl, showNoRequest, showReply, showWaiting } from "./output.js";
import { recall, remember } from "./saved.js";
import { tasksOf, titleOf } from "./tasks.js";

const TYPING_PAUSE_MS = 250;
const PATIENCE_MS = 1000;
const RETRIES = 3;

let name, model, task, timer, inFlight;
let answerer; // The version that gave the result on show. Beside a canary, it may not be `model`.
let retriesLeft = 0; // Of a request whose failure may pass.

const identityOf = (name, model) => [name, model?.version, model?.created, model?.task].join();

/** Called after every look at the list, so it runs the model only if it is another. */
export function showModel(newName, newModel) {
  const isSame = identityOf(name, model) === identityOf(newName, newModel);
  const isFirst = !model;
  [name, model] = [newName, newModel];
  if (!isSame) answerer = undefined;
  showFacts();
  if (isSame) return;
  byId("request").hidden = false;
  offerTasks();
  // After a pause: arrow keys go through the menu, and each model on the way might be loaded.
  if (isFirst) run();
  else runSoon();
}

export function showMissing(error) {
  supersede();
  name = model = undefined;
  byId("facts").textContent = "";
  byId("request").hidden = true;
  showNoRequest({ error });
}

/** The server has answered. What it failed to answer before is asked again. */
export function catchUp(wasAway) {
  if (!model) return;
  if (wasAway) run();
  else if (retriesLeft) run(retriesLeft - 1);
}

function showFacts() {
  const isOther = answerer && answerer.version !== model.version;
  const described = isOther ? (listedModel(`${model.id}@${answerer.version}`) ?? answerer) : model;
  const { source, version, share, recheck, precision, loaded, defaults, prompts } = described;
  const facts = [
    titleOf(described),
    recheck ? "int8, close calls in fp32" : precision,
    `reads ${described.max_length} tokens at a time`,
    share < 1 && `version ${version} is ${roleOf(described)}`,
    !loaded && !answerer && "loads on first use",
  ];
  const listed = (title, values) => {
    const pairs = Object.entries(values).map(([key, value]) => `${key} ${JSON.stringify(value)}`);
    return pairs.length && `${title}: ${pairs.join(" · ")}`;
  };
  const stored = [listed("Stored defaults", defaults), listed("Prompts", prompts)];
  const summary = facts.filter(Boolean).join(" · ");
  const text = [source, summary, ...stored].filter(Boolean).join("\n");
  if (byId("facts").textContent !== text) byId("facts").textContent = text;
}

function offerTasks() {
  const tasks = tasksOf(model);
  const place = `mode ${tasks[0].id}`;
  const first = tasks.find(({ id }) => id === recall(place)) ?? tasks[0];
  const choice = (offered) => {
    const radio = element("input", { type: "radio", name: "task", checked: offered === first });
    radio.onchange = () => {
      remember(place, offered.id);
      chooseTask(offered);
      run();
    };
    return element("label", {}, [radio, offered.title]);
  };
  byId("modes").replaceChildren(...(tasks.length > 1 ? tasks.map(choice) : []));
  chooseTask(first);
}

function chooseTask(chosen) {
  showNoRequest({ hint: "Running…" });
  const form = formOf(chosen);
  form.adaptTo(model);
  form.showMistake();
  // Only for another form: a new version may arrive while the user types.
  if (chosen.id !== task?.id) byId("fields").replaceChildren(...form.nodes);
  task = chosen;
  offerLongExample();
}

function offerLongExample() {
  const button = byId("long-example");
  button.hidden = !task.longExample;
  button.textContent = formOf(task).showsExample ? "Back to your text" : "Try a long text";
}

/** Whatever was asked before is out of date, and its reply is never shown. */
function supersede() {
  clearTimeout(timer);
  inFlight?.abort();
  retriesLeft = 0;
  showBusy();
}

function runSoon() {
  supersede();
  timer = setTimeout(run, TYPING_PAUSE_MS);
}

async function run(retries = RETRIES) {
  if (!model) return;
  supersede();
  const form = formOf(task);
  if (form.missing) {
    form.showMistake();
    return showNoRequest({ hint: `Fill in “${form.missing}” to see a result.` });
  }

  const request = { model: name, ...task.request(form.values, model) };
  const route = task.route ?? model.route;
  const body = asBody(request);
  showCurl(asCurl(route, body));

  inFlight = new AbortController();
  const { signal } = inFlight;
  const awaited = model.loaded ? "the server" : `${name} to load`;
  timer = setTimeout(showWaiting, PATIENCE_MS, `Waiting for ${awaited}…`);
  const reply = await post(route, body, signal);
  const [found, unknown, lookedUp] = await Promise.all([
    answeredBy(reply) && findModel(answeredBy(reply)),
    !reply.error && unknownWords(answeredBy(reply) ?? name, form.texts, signal),
    !reply.error && task.lookUp?.(reply, signal),
  ]);
  if (signal.aborted) return;
  clearTimeout(timer);
  retriesLeft = reply.isTransient ? retries : 0;
  answerer = found?.model;
  showFacts();
  const mistake = mistakeIn(reply, task, form);
  form.showMistake(mistake);
  showReply(reply, { task, request, model: answerer ?? model, unknown, lookedUp, mistake });
}

byId("fields").oninput = () => {
  formOf(task).changed();
  runSoon();
};
byId("long-example").onclick = () => {
  formOf(task).swapDrafts(task.longExample(model));
  offerLongExample();
  run();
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
