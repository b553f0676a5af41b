// For each task: its fields with an example, the request that they make, and the view of its reply.
// A `lookUp` fetches what the view needs beside the reply.

import { answeredBy, get, spellingsOf } from "./api.js";
import { PASSAGES, REVIEW } from "./examples.js";
import {
  fraction,
  line,
  lines,
  menu,
  number,
  template,
  text,
  textWithToken,
  toggle,
} from "./fields.js";
import * as views from "./views.js";

const AGGREGATES = { "": "As the model needs", mean: "Their mean", max: "Their highest" };
const IN_WINDOWS = { return_windows: true, window: 44 };

const splitFields = () => ({
  return_windows: toggle("Show the text in windows, each with its own result"),
  window: { ...number("Tokens in a window", 64, "as many as fit"), needs: "return_windows" },
});

const windowFields = () => ({
  ...splitFields(),
  aggregate: { ...menu("Overall result", AGGREGATES), needs: "return_windows" },
});

const pairFields = (first, second) => ({
  text: text("Text", first, { rows: 3 }),
  pair: text("Second text", second, { rows: 1, optional: true }),
  ...windowFields(),
});

const pairRequest = ({ text, pair, ...options }) => ({
  inputs: pair ? { text, text_pair: pair } : text,
  ...options,
});

const asTheyAre = (values) => values;

const classifierFields = (first, second) => ({
  ...pairFields(first, second),
  threshold: fraction("Threshold", 0, { zeroIsOff: true }),
});

const classification = {
  id: "classification",
  title: "Classification",
  fields: () => classifierFields("A warm, funny film.", ""),
  longExample: { text: REVIEW, pair: "", ...IN_WINDOWS },
  request: pairRequest,
  view: views.labels,
};

const multiLabel = {
  ...classification,
  id: "multi_label",
  fields: () => ({ ...classification.fields(), threshold: fraction("Threshold", 0.5) }),
};

const inference = {
  ...classification,
  id: "inference",
  fields: () => classifierFields("The ferry left the harbour at dawn.", "A boat set out early."),
  longExample: { text: REVIEW, pair: "The food was bad.", ...IN_WINDOWS },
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

const spanFinding = (model) => ({
  ...tagging,
  id: "gliner",
  fields: () => ({
    ...tagging.fields(),
    labels: lines("Labels", model.defaults.labels ?? ["person", "location", "organization"]),
    nested: toggle("Keep entities inside others"),
  }),
});

const zeroShot = {
  id: "zero_shot",
  title: "Zero-shot",
  route: "/v1/zero-shot",
  fields: () => ({
    inputs: text("Text", "My parcel is a week late, and nobody can say where it is.", { rows: 3 }),
    labels: lines("Labels", ["delivery", "billing", "product quality"]),
    template: template("Hypothesis", "This example is {}.", { note: "{} stands for the label" }),
    multi_label: toggle("Several labels may apply"),
    ...windowFields(),
  }),
  longExample: { inputs: REVIEW, labels: "praise\na complaint", ...IN_WINDOWS },
  request: asTheyAre,
  view: views.labels,
};

const isNli = ({ labels }) => labels.length > 1 && labels.some((label) => /^entail/i.test(label));

function classifierModes(model) {
  if (model.defaults.labels) return [zeroShot];
  const own = model.multi_label ? multiLabel : isNli(model) ? inference : classification;
  return isNli(model) ? [own, zeroShot] : [own];
}

const regression = {
  id: "regression",
  title: "Score",
  fields: () => pairFields("When is high tide?", "High tide is at noon today."),
  longExample: { text: "How was dinner?", pair: REVIEW, ...IN_WINDOWS, aggregate: "max" },
  request: pairRequest,
  view: views.score,
};

const rerank = {
  id: "rerank",
  title: "Rank passages",
  route: "/v1/rerank",
  fields: () => ({
    query: line("Query", "When does the last ferry leave?"),
    documents: lines("Passages", PASSAGES, { rows: 6 }),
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
    request: ({ question, context, ...options }) => ({
      inputs: { question, context },
      top_k: 3,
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
    modes: (model) => [model.labels.length ? tagging : spanFinding(model)],
  },
  embedding: {
    title: "Embeddings",
    fields: () => ({ ...comparisonFields(), ...splitFields() }),
    longExample: { text: REVIEW, others: "The food was bad.", ...IN_WINDOWS },
    request: ({ text, others, ...options }) => ({ inputs: [text, ...others], ...options }),
    view: views.similarities,
  },
  sparse_embedding: {
    title: "Sparse vectors",
    fields: comparisonFields,
    request: ({ text, others }) => ({ inputs: [text, ...others] }),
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
