// Each view takes a reply's results, its request with the stored defaults filled in, the version
// that answered, and what its task looked up. It gives `{headline, parts}`.

import { counted, element } from "./dom.js";
import { bars, caption, huesOf, passage, percent, strip } from "./figures.js";
import { byLabel, byScore, flagged } from "./windows.js";

const TERMS_SHOWN = 10;
const VECTORS_SHOWN = 4;
const EVEN_ODDS = 0.5; // Of a score from 0 to 1 that stands alone: below it, the answer is no.

/** The labels that a result gives its text, and the words for it if there are none. */
function verdictOf({ label, labels, confidence, unsure }, isOnlyLabel) {
  if (isOnlyLabel) {
    const applies = !(unsure ?? confidence < EVEN_ODDS);
    return { chosen: labels ?? (applies ? [label] : []), none: "Does not apply" };
  }
  const none = unsure ? `Unsure: perhaps ${label}` : "No label reaches the threshold";
  return { chosen: labels ?? (unsure ? [] : [label]), none };
}

export function labels([result], request, model) {
  const all = request.labels ?? model.labels;
  const { passages, windows } = result;
  const { chosen, none } = verdictOf(result, all.length === 1);
  const found = [...new Set(passages?.map(({ label }) => label))];
  const coloured = new Set([...chosen, ...found, ...(windows ?? []).map(({ label }) => label)]);
  const hueOf = huesOf(all);
  const rows = result.scores.map(({ label, confidence }) => ({
    name: label,
    value: confidence,
    chosen: chosen.includes(label),
    hue: coloured.has(label) ? hueOf(label) : undefined,
  }));
  const sought = all.filter((label) => request.flag?.includes(label)).join(" or ");
  const meanings = [
    found.length && "The scores of the strongest passage",
    passages?.length === 0 && `No passage is flagged as ${sought}. The whole text's scores`,
    result.labels && "Each label is scored on its own",
    !found.length && request.aggregate === "max" && "Each label's highest confidence in any window",
  ];
  return {
    headline: found.length ? `Flagged: ${found.join(", ")}` : chosen.join(", ") || none,
    parts: [
      ...meanings.filter(Boolean).map(caption),
      bars(rows),
      ...(found.length ? flagged(passages, request.inputs, hueOf) : []),
      ...(windows ? byLabel(windows, request.inputs, hueOf) : []),
    ],
  };
}

export function score([result], request) {
  return {
    headline: result.score.toPrecision(5),
    parts: [
      element("p", { className: "aside" }, "The model's raw output, on its own scale."),
      result.windows && caption(`The ${request.aggregate ?? "mean"} of the windows' scores`),
      ...(result.windows ? byScore(result.windows, request.inputs, "score") : []),
    ],
  };
}

/** These results come best first. The first need not be any good. */
export function ranking(results, request) {
  const fits = results[0].relevance_score >= EVEN_ODDS;
  const rows = ranked(results, request, 1);
  return {
    headline: fits ? leadOf(results, "fits best") : "No passage is a clear match",
    parts: [
      caption("Relevance to the query, from 0 to 1"),
      bars(rows.map((row) => ({ ...row, chosen: fits && row.chosen }))),
    ],
  };
}

/** MaxSim has no fixed scale, so the first passage's score sets that of the bars. */
export function maxSimRanking(results, request) {
  return {
    headline: leadOf(results, "ranks first"),
    parts: [
      caption("MaxSim with the query. It orders the passages, and does not say whether any fits"),
      bars(ranked(results, request, Math.abs(results[0].relevance_score) || 1)),
    ],
  };
}

function ranked(results, request, scale) {
  return results.map(({ index, relevance_score: value }) => ({
    number: index + 1,
    name: request.documents[index],
    value: value / scale,
    figure: value.toPrecision(4),
    chosen: value === results[0].relevance_score,
  }));
}

function leadOf([best, ...others], words) {
  const level = others.filter((other) => other.relevance_score === best.relevance_score).length;
  if (level) return `${level + 1} passages tie for first`;
  if (others.length) return `Passage ${best.index + 1} ${words}`;
  return `The passage scores ${best.relevance_score.toPrecision(4)}`;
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
  const own = model.labels.map((label) => label.replace(/^[BIESLU]-/, ""));
  const hueOf = huesOf(request.labels ?? [...new Set(own)]);
  const found = result.entities.map(({ label, text, start, end, confidence }) => ({
    start,
    end,
    name: text,
    value: confidence,
    chosen: true,
    tag: label,
    hue: hueOf(label),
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
