// Each view takes a reply's results, its request and the model, and gives `{headline, parts}`.

import { counted, element } from "./dom.js";
import { bars, caption, passage, percent, strip } from "./figures.js";

const FIRST_HUE = 225;
const GOLDEN_ANGLE = 137.5; // However many hues are taken, they stay far apart.

export function labels([result]) {
  const chosen = result.labels ?? [result.label];
  const rows = result.scores.map(({ label, confidence }) => ({
    name: label,
    value: confidence,
    chosen: chosen.includes(label),
  }));
  return {
    headline: chosen.length ? chosen.join(", ") : "No label reaches the threshold",
    parts: [result.labels && caption("Each label is scored on its own"), bars(rows)],
  };
}

export function score([result]) {
  return {
    headline: result.score.toPrecision(5),
    parts: [element("p", { className: "aside" }, "The model's raw output, on its own scale.")],
  };
}

export function answers([result], request) {
  const [best] = result.answers;
  const rows = result.answers.map((answer) => ({
    name: answer.text,
    value: answer.confidence,
    chosen: answer === best,
  }));
  const none = result.no_answer_confidence;
  return {
    headline: best?.text ?? "No answer",
    parts: [
      passage(request.inputs.context, best ? [best] : []),
      bars(rows),
      none !== undefined &&
        element("p", { className: "aside" }, `Confidence that there is none: ${percent(none)}`),
    ],
  };
}

export function masks([result], request) {
  const spans = result.masks.map((mask) => ({ ...mask, filling: mask.candidates[0].token }));
  const candidates = result.masks.flatMap((mask, index) => [
    result.masks.length > 1 && caption(`Mask ${index + 1}`),
    bars(
      mask.candidates.map(({ token, confidence }, rank) => ({
        name: token,
        value: confidence,
        chosen: rank === 0,
      })),
    ),
  ]);
  return {
    headline: spans.map((span) => span.filling).join(", "),
    parts: [passage(request.inputs, spans), ...candidates],
  };
}

export function entities([result], request, model) {
  // By the model's own order, so that a kind keeps its colour from one text to the next.
  const kinds = [...new Set(model.labels.map((label) => label.replace(/^[BIESLU]-/, "")))];
  const found = result.entities.map(({ label, text, start, end, confidence }) => ({
    start,
    end,
    name: text,
    value: confidence,
    chosen: true,
    tag: label,
    hue: FIRST_HUE + GOLDEN_ANGLE * kinds.indexOf(label),
  }));
  return {
    headline: found.length ? counted(found.length, "entity", "entities") : "No entities",
    parts: [passage(request.inputs, found), bars(found)],
  };
}

export function similarities([{ embedding }, ...others], request) {
  const rows = others
    .map((other, index) => ({
      name: request.inputs[index + 1],
      value: cosine(embedding, other.embedding),
      tag: other.truncated && "truncated",
    }))
    .sort((a, b) => b.value - a.value)
    .map((row, rank) => ({ ...row, figure: row.value.toFixed(3), chosen: rank === 0 }));
  const size = counted(embedding.length, "dimension");
  return {
    headline: rows.length ? `Nearest: cosine ${rows[0].figure}` : size,
    parts: [rows.length && bars(rows), caption(`The text's vector, ${size}`), strip(embedding)],
  };
}

export function plain([{ truncated, ...result }]) {
  return { headline: "Result", parts: [element("pre", {}, JSON.stringify(result, null, 2))] };
}

function cosine(a, b) {
  const product = a.reduce((sum, value, index) => sum + value * b[index], 0);
  return product / (Math.hypot(...a) * Math.hypot(...b) || 1);
}
