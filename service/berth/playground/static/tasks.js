// For each task: its fields with an example, the request that they make, and the view of its reply.
// A `lookUp` fetches what the view needs beside the reply. A `longExample` gives the fields' states
// for a long text. `placeOfInput` says which field, and which item in it, an input came from.

import { answeredBy, get, spellingsOf } from "./api.js";
import { PASSAGES, REVIEW } from "./examples.js";
import {
  fraction,
  labelList,
  line,
  lines,
  menu,
  template,
  text,
  textWithToken,
  toggle,
} from "./fields.js";
import { flagField, flagging } from "./flag.js";
import * as views from "./views.js";

const WINDOW_TOKENS = 44; // About one paragraph of the long example.

const asTheyAre = (values) => values;

/** The page's own choices of `options`, which give way to a version's stored defaults. */
const unlessStored = (model, options) =>
  Object.fromEntries(Object.entries(options).filter(([name]) => !(name in model.defaults)));

const flagFields = () => ({ flag: flagField(), threshold: fraction("Threshold") });

// Scores and vectors have no labels to flag, so their texts are shown window by window.
const shadingFields = () => ({ return_windows: toggle("Score each part of a long text") });

function withWindow(options, model) {
  const window = Math.min(WINDOW_TOKENS, model.max_length);
  return { ...options, ...(options.return_windows && unlessStored(model, { window })) };
}

const pairFields = (first, second) => ({
  text: text("Text", first, { rows: 3 }),
  text_pair: text("Second text", second, { rows: 1, optional: true }),
});

const pairRequest = ({ text, text_pair, ...options }) => ({
  inputs: text_pair ? { text, text_pair } : text,
  ...options,
});

/** A long example that flags the label which `pattern` matches, or else the last one. */
const reviewFlagged = (pattern, text_pair) => (model) => {
  const label = model.labels.find((label) => pattern.test(label)) ?? model.labels.at(-1);
  return { text: REVIEW, text_pair, flag: flagging(model, [label]) };
};

const classification = {
  id: "classification",
  title: "Classification",
  fields: () => ({ ...pairFields("A warm, funny film.", ""), ...flagFields() }),
  longExample: reviewFlagged(/^neg|^1 star/i, ""),
  request: pairRequest,
  view: views.labels,
};

const inference = {
  ...classification,
  id: "inference",
  fields: () => ({
    ...pairFields("The ferry left the harbour at dawn.", "A boat set out early."),
    ...flagFields(),
  }),
  longExample: reviewFlagged(/^entail/i, "The food was bad."),
};

const tagging = {
  id: "token_classification",
  title: "Entities",
  fields: () => ({
    inputs: text(
      "Text",
      "Roald Amundsen sailed from Norway in 1910, and told the Royal Geographical Society " +
        "about Antarctica two years later.",
      { rows: 7 },
    ),
  }),
  request: asTheyAre,
  view: views.entities,
};

const spanFinding = {
  ...tagging,
  id: "gliner",
  fields: () => ({
    ...tagging.fields(),
    labels: labelList(["person", "location", "organization"]),
    nested: toggle("Keep entities inside others"),
    threshold: fraction("Threshold"),
  }),
};

const zeroShot = {
  id: "zero_shot",
  title: "Zero-shot",
  route: "/v1/zero-shot",
  fields: () => ({
    inputs: text("Text", "My parcel is a week late, and nobody can say where it is.", { rows: 3 }),
    labels: labelList(["delivery", "billing", "product quality"]),
    template: template("Hypothesis", "This example is {}.", { note: "{} stands for the label" }),
    multi_label: toggle("Several labels may apply"),
    ...flagFields(),
  }),
  longExample: (model) => ({
    inputs: REVIEW,
    labels: "praise, a complaint",
    flag: flagging(model, ["a complaint"]),
  }),
  request: asTheyAre,
  view: views.labels,
};

const isNli = ({ labels }) => labels.length > 1 && labels.some((label) => /^entail/i.test(label));

function classifierModes(model) {
  if (model.defaults.labels) return [zeroShot];
  return isNli(model) ? [inference, zeroShot] : [classification];
}

const regression = {
  id: "regression",
  title: "Score",
  fields: () => ({
    ...pairFields("When is high tide?", "High tide is at noon today."),
    ...shadingFields(),
  }),
  longExample: () => ({ text: "How was dinner?", text_pair: REVIEW, return_windows: true }),
  request: (values, model) => withWindow(pairRequest(values), model),
  view: views.score,
};

const rerank = {
  id: "rerank",
  title: "Rank passages",
  route: "/v1/rerank",
  fields: () => ({
    query: line("Query", "When does the last ferry leave?"),
    documents: lines("Passages", PASSAGES, { rows: 6, item: "Passage" }),
  }),
  request: asTheyAre,
  view: views.ranking,
};

const maxSimRerank = { ...rerank, view: views.maxSimRanking };

const tokenVectors = {
  id: "multi_vector_embedding",
  title: "Token vectors",
  fields: () => ({
    inputs: text("Text", "When does the last ferry leave?", { rows: 2 }),
    input_type: menu("Read it as", { query: "A query", document: "A document" }),
  }),
  request: asTheyAre,
  view: views.tokenVectors,
};

/** A checkpoint does not say that it ranks, so its name decides which of the two opens first. */
function regressionModes({ id, source }) {
  const ranks = /rank|relevan|marco/i.test(`${id} ${source.split("/").at(-1)}`);
  return ranks ? [rerank, regression] : [regression, rerank];
}

const comparisonFields = () => ({
  text: text("Text", "When does the next boat leave?", { rows: 2 }),
  others: lines(
    "Compare with",
    ["The ferry departs at noon.", "Trains run every hour.", "I burnt the toast."],
    { optional: true },
  ),
});

const placeInComparison = (index) => (index === 0 ? ["text"] : ["others", index && index - 1]);

const promptField = () => ({
  ...menu("Read them as", { "": "The model's default", query: "Queries", document: "Documents" }),
  suits: (model) => Object.keys(model.prompts).length > 0,
});

// A first visit opens on the first of these that the server has.
const BY_MODEL_TASK = {
  classification: { title: "Classification", modes: classifierModes },
  regression: { title: "Regression and reranking", modes: regressionModes },
  question_answering: {
    title: "Question answering",
    fields: () => ({
      question: line("Question", "When does the last ferry leave?"),
      context: text(
        "Context",
        "The harbour opens at six in the morning. Ferries to the islands run every hour, and " +
          "the last one leaves at half past nine. Tickets are sold on the quay.",
        { rows: 7 },
      ),
      allow_no_answer: toggle("The context may hold no answer"),
    }),
    request: ({ question, context, ...options }, model) => ({
      inputs: { question, context },
      ...unlessStored(model, { top_k: 3 }),
      ...options,
    }),
    view: views.answers,
  },
  fill_mask: {
    title: "Fill-mask",
    fields: () => ({
      inputs: textWithToken("Text", "The boat left the [MASK] at dawn.", "[MASK]"),
    }),
    request: asTheyAre,
    view: views.masks,
  },
  token_classification: {
    title: "Entities",
    // A GLiNER model has no labels of its own.
    modes: (model) => [model.labels.length ? tagging : spanFinding],
  },
  embedding: {
    title: "Embeddings",
    fields: () => ({ ...comparisonFields(), input_type: promptField(), ...shadingFields() }),
    longExample: () => ({ text: REVIEW, others: "The food was bad.", return_windows: true }),
    request: ({ text, others, ...options }, model) =>
      withWindow({ inputs: [text, ...others], ...options }, model),
    placeOfInput: placeInComparison,
    view: views.similarities,
  },
  sparse_embedding: {
    title: "Sparse vectors",
    fields: comparisonFields,
    request: ({ text, others }) => ({ inputs: [text, ...others] }),
    placeOfInput: placeInComparison,
    lookUp(reply, signal) {
      const ids = views.heaviestTerms(reply.json.results[0]).map(({ id }) => id);
      return spellingsOf(answeredBy(reply), ids, signal);
    },
    view: views.terms,
  },
  multi_vector_embedding: {
    title: "Multi-vector (ColBERT)",
    modes: () => [maxSimRerank, tokenVectors],
  },
};

/** A task with no entry above gets a box for each text that the server says it takes. */
export async function learnTask(model) {
  if (model.task in BY_MODEL_TASK) return;
  const { json } = await get(`/v2/models/${model.id}/versions/${model.version}/config`);
  const inputs = json?.input ?? [{ name: "text" }];
  BY_MODEL_TASK[model.task] = {
    title: model.task,
    fields: () =>
      Object.fromEntries(inputs.map(({ name, optional }) => [name, text(name, "", { optional })])),
    request(values) {
      const given = Object.entries(values).filter(([, value]) => value);
      return { inputs: inputs.length > 1 ? Object.fromEntries(given) : given[0][1] };
    },
    view: views.plain,
  };
}

export const titleOf = (model) => BY_MODEL_TASK[model.task].title;

/** The lower, the better for a first visit. An NLI model needs explaining, so it comes later. */
export const rankOf = (model) => Object.keys(BY_MODEL_TASK).indexOf(model.task) + isNli(model) / 2;

/** What an entry of /v1/models can do, the likeliest first. */
export function tasksOf(model) {
  const task = BY_MODEL_TASK[model.task];
  return task.modes?.(model) ?? [{ id: model.task, ...task }];
}
