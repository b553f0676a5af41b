// For each task: its fields with an example, the request that they make, and the view of its reply.

import { call } from "./api.js";
import { fraction, line, lines, text, textWithToken, toggle } from "./fields.js";
import * as views from "./views.js";

const pairFields = (first, second) => ({
  text: text("Text", first),
  pair: text("Second text", second, { rows: 2, optional: true }),
  overflow: toggle("Read all of a long text, in windows", "window"),
});

const pairRequest = ({ text, pair, ...options }) => ({
  inputs: pair ? { text, text_pair: pair } : text,
  ...options,
});

const asTheyAre = (values) => values;

const classification = {
  title: "Classification",
  fields: () => pairFields("A warm, funny film that stays with you long after the credits.", ""),
  request: pairRequest,
  view: views.labels,
};

const multiLabel = {
  ...classification,
  fields: () => ({ ...classification.fields(), threshold: fraction("Threshold", 0.5) }),
};

const inference = {
  ...classification,
  fields: () => pairFields("The ferry left the harbour at dawn.", "A boat set out early."),
};

const zeroShot = {
  title: "Zero-shot",
  route: "/v1/zero-shot",
  fields: () => ({
    inputs: text("Text", "My parcel is a week late, and nobody can say where it is.", { rows: 3 }),
    labels: lines("Labels", ["delivery", "billing", "product quality"]),
    template: line("Hypothesis", "This example is {}.", { note: "{} stands for the label" }),
    multi_label: toggle("Several labels may apply"),
  }),
  request: asTheyAre,
  view: views.labels,
};

function classifierModes(model) {
  const isNli = model.labels.length > 1 && model.labels.some((label) => /^entail/i.test(label));
  const own = model.multi_label ? multiLabel : isNli ? inference : classification;
  return isNli ? [own, zeroShot] : [own];
}

const BY_MODEL_TASK = {
  classification: { ...classification, modes: classifierModes },
  regression: {
    title: "Regression",
    fields: () => pairFields("When is high tide?", "High tide is at noon today."),
    request: pairRequest,
    view: views.score,
  },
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
  },
  embedding: {
    title: "Embeddings",
    fields: () => ({
      text: text("Text", "When does the next boat leave?", { rows: 2 }),
      others: lines(
        "Compare with",
        ["The ferry departs at noon.", "Trains run every hour.", "I burnt the toast."],
        { optional: true },
      ),
    }),
    request: ({ text, others }) => ({ inputs: [text, ...others] }),
    view: views.similarities,
  },
};

/** A task with no entry above gets a box for each text that the server says it takes. */
export async function learnTask(model) {
  if (model.task in BY_MODEL_TASK) return;
  const { json } = await call(`/v2/models/${model.id}/config`);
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

/** What an entry of /v1/models can do, its own task first. */
export function tasksOf(model) {
  const task = BY_MODEL_TASK[model.task];
  return task.modes?.(model) ?? [task];
}
