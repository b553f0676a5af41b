// Each view takes a reply's results, its request, the model and what its task looked up. It gives
// `{headline, parts}`.

import { counted, element } from "./dom.js";
import { bars, caption, hueOf, passage, percent, strip } from "./figures.js";
import { byLabel, byScore, flagged } from "./windows.js";

const TERMS_SHOWN = 10;
const VECTORS_SHOWN = 4;

export function labels([result], request) {
  const chosen = result.labels ?? (result.unsure ? [] : [result.label]);
  const windows = result.windows && byLabel(result.windows, request.inputs);
  const rows = result.scores.map(({ label, confidence }) => {
    const hue = windows?.hueOf(label);
    return { name: label, value: confidence, chosen: chosen.includes(label), hue };
  });
  const none = result.unsure ? `Unsure: perhaps ${result.label}` : "No label reaches the threshold";
  return {
    headline: chosen.join(", ") || none,
    parts: [
      result.labels && caption("Each label is scored on its own"),
      request.aggregate === "max" && caption("Each label's highest confidence in any window"),
      bars(rows),
      ...(result.passages ? flagged(result.passages, request.inputs) : []),
      ...(windows?.parts ?? []),
    ],
  };
}

export function score([result], request) {
  return {
    headline: result.score.toPrecision(5),
    parts: [
      element("p", { className: "aside" }, "The model's raw output, on its own scale."),
      ...(result.windows ? byScore(result.windows, request.inputs, "score") : []),
    ],
  };
}

export const ranking = (results, request) =>
  ranked(results, request, "Relevance to the query, from 0 to 1", 1);

/** MaxSim has no upper bound, so the best passage's sets the scale. */
export const maxSimRanking = (results, request) =>
  ranked(results, request, "MaxSim with the query", Math.abs(results[0].relevance_score) || 1);

/** These results come best first. */
function ranked(results, request, meaning, scale) {
  const rows = results.map(({ index, relevance_score: value }, rank) => ({
    name: request.documents[index],
    value: value / scale,
    figure: value.toPrecision(4),
    chosen: rank === 0,
  }));
  return {
    headline: `Passage ${results[0].index + 1} fits best`,
    parts: [caption(meaning), bars(rows)],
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

// How WordPiece spells the rest of a word.
const CONTINUATION = /^##(?=[^#])/;

/** A candidate as a reader would say it: a piece is joined to the word that it continues. */
function wordOf(token, before) {
  if (!CONTINUATION.test(token)) return token;
  return (before.match(/[\p{L}\p{M}\p{N}]+$/u)?.[0] ?? "…") + token.replace(CONTINUATION, "");
}

export function masks([result], request) {
  const characters = Array.from(request.inputs);
  const found = result.masks.map(({ start, end, candidates }) => ({
    start,
    end,
    filling: candidates[0].token.replace(CONTINUATION, ""),
    rows: candidates.map(({ token, confidence }, rank) => ({
      name: wordOf(token, characters.slice(Math.max(start - 40, 0), start).join("")),
      value: confidence,
      chosen: rank === 0,
    })),
  }));
  const candidates = found.flatMap(({ rows }, index) => [
    found.length > 1 && caption(`Mask ${index + 1}`),
    bars(rows),
  ]);
  return {
    headline: found.map(({ rows }) => rows[0].name).join(", "),
    parts: [passage(request.inputs, found), ...candidates],
  };
}

export function entities([result], request, model) {
  // By the model's own order, so that a kind keeps its colour from one text to the next.
  const own = model.labels.map((label) => label.replace(/^[BIESLU]-/, ""));
  const kinds = request.labels ?? [...new Set(own)];
  const found = result.entities.map(({ label, text, start, end, confidence }) => ({
    start,
    end,
    name: text,
    value: confidence,
    chosen: true,
    tag: label,
    hue: hueOf(kinds.indexOf(label)),
  }));
  return {
    headline: found.length ? counted(found.length, "entity", "entities") : "No entities",
    parts: [passage(request.inputs, found), bars(found)],
  };
}

/** A row for each text after the first, the nearest on top. */
function compared(others, request, nearness) {
  return others
    .map((other, index) => ({
      name: request.inputs[index + 1],
      value: nearness(other),
      tag: other.truncated && "truncated",
    }))
    .sort((a, b) => b.value - a.value)
    .map((row, rank) => ({ ...row, figure: row.value.toFixed(3), chosen: rank === 0 }));
}

export function similarities([{ embedding, windows }, ...others], request) {
  const rows = compared(others, request, (other) => cosine(embedding, other.embedding));
  const size = counted(embedding.length, "dimension");
  const [target, meaning] = others.length
    ? [others[0].embedding, "cosine with the first text to compare"]
    : [embedding, "cosine with the whole text"];
  const scored = windows?.map((window) => ({ ...window, score: cosine(window.embedding, target) }));
  return {
    headline: rows.length ? `Nearest: cosine ${rows[0].figure}` : size,
    parts: [
      rows.length && bars(rows),
      ...(scored ? byScore(scored, request.inputs[0], meaning) : []),
      caption(`The text's vector, ${size}`),
      strip(embedding),
    ],
  };
}

export const heaviestTerms = ({ indices, values }) =>
  indices
    .map((id, place) => ({ id, value: values[place] }))
    .sort((a, b) => b.value - a.value)
    .slice(0, TERMS_SHOWN);

export function terms([own, ...others], request, model, spellings) {
  const weights = new Map(own.indices.map((id, place) => [id, own.values[place]]));
  const dot = ({ indices, values }) =>
    indices.reduce((sum, id, place) => sum + values[place] * (weights.get(id) ?? 0), 0);
  const rows = heaviestTerms(own).map(({ id, value }) => ({
    name: spellings.get(id) ?? `token ${id}`,
    value,
    figure: value.toFixed(3),
    chosen: true,
  }));
  // These values have no upper bound, so the first row's sets the scale.
  const scaled = (all) => all.map((row) => ({ ...row, value: row.value / (all[0].value || 1) }));
  const titled = (title, all) => (all.length ? [caption(title), bars(scaled(all))] : []);
  return {
    headline: counted(own.indices.length, "term"),
    parts: [
      ...titled("Dot product with the text", compared(others, request, dot)),
      ...titled("The text's heaviest terms", rows),
    ],
  };
}

export function tokenVectors([result]) {
  const vectors = result.shape ? decoded(result) : result.embeddings;
  const shown = vectors.slice(0, VECTORS_SHOWN);
  const size = counted(vectors[0]?.length ?? 0, "dimension");
  return {
    headline: `${counted(vectors.length, "vector")} of ${size}`,
    parts: [caption(`The first ${counted(shown.length, "vector")}`), ...shown.map(strip)],
  };
}

/** For a version that stores base64 as its default. */
function decoded({ embeddings, shape: [count, size] }) {
  const bytes = Uint8Array.from(atob(embeddings), (character) => character.charCodeAt(0));
  const values = Array.from(new Float32Array(bytes.buffer));
  return Array.from({ length: count }, (_, row) => values.slice(row * size, (row + 1) * size));
}

export function plain([{ truncated, ...result }]) {
  return { headline: "Result", parts: [element("pre", {}, JSON.stringify(result, null, 2))] };
}

function cosine(a, b) {
  const product = a.reduce((sum, value, index) => sum + value * b[index], 0);
  return product / (Math.hypot(...a) * Math.hypot(...b) || 1);
}
