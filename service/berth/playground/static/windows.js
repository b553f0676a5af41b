// A long text, with its flagged passages or its windows shaded.

import { counted } from "./dom.js";
import { caption, passage, percent } from "./figures.js";

/** The passages in which a label of `flag` was found. One may have several labels. */
export function flagged(passages, inputs, hueOf) {
  const byPlace = new Map();
  for (const found of passages) {
    const place = `${found.start} ${found.pair_start}`;
    byPlace.set(place, [...(byPlace.get(place) ?? []), found]);
  }
  const shades = Array.from(byPlace.values(), (all) => {
    const [best] = all.sort((a, b) => b.confidence - a.confidence);
    const tag = all.map(({ label, confidence }) => `${label} ${percent(confidence)}`).join(" · ");
    return { ...best, tag, hue: hueOf(best.label), strength: 1, weight: best.confidence };
  });
  return [caption(`Found in ${counted(shades.length, "passage")}`), ...shaded(shades, inputs)];
}

/** Each window in its label's colour, for a version that stores `return_windows`. */
export function byLabel(windows, inputs, hueOf) {
  const nameOf = (window) =>
    window.unsure ? "unsure" : (window.labels ?? [window.label]).join(", ") || "no label";
  const counts = new Map();
  for (const name of windows.map(nameOf)) counts.set(name, (counts.get(name) ?? 0) + 1);
  const shades = windows.map((window) => {
    const rarity = windows.length - counts.get(nameOf(window));
    const isDecided = !window.unsure && window.labels?.length !== 0;
    return {
      ...window,
      tag: `${nameOf(window)} ${percent(window.confidence)}`,
      hue: hueOf(window.label),
      strength: isDecided ? window.confidence : 0,
      weight: isDecided ? rarity + window.confidence : 0,
    };
  });
  const tally = Array.from(counts, ([name, count]) => `${name} in ${count}`).join(", ");
  return [caption(`${counted(windows.length, "window")}: ${tally}`), ...shaded(shades, inputs)];
}

/** The higher a window's `score`, the deeper its shade. */
export function byScore(windows, inputs, meaning) {
  const lowest = windows.reduce((least, { score }) => Math.min(least, score), Infinity);
  const highest = windows.reduce((most, { score }) => Math.max(most, score), -Infinity);
  const shades = windows.map((window) => ({
    ...window,
    tag: window.score.toPrecision(3),
    strength: highest > lowest ? (window.score - lowest) / (highest - lowest) : 1,
    weight: window.score,
  }));
  const title = caption(`${counted(windows.length, "window")}, shaded by ${meaning}`);
  return [title, ...shaded(shades, inputs)];
}

/** The text, and its pair if that was split. */
function shaded(shades, inputs) {
  const first = spansOf(shades);
  const second = inputs.text_pair
    ? spansOf(shades.map((shade) => ({ ...shade, start: shade.pair_start, end: shade.pair_end })))
    : [];
  const isPart = ([{ start, end }], text) => end - start < Array.from(text.trim()).length;
  const splitsPair = second.length > 0 && isPart(second, inputs.text_pair);
  const text = inputs.text ?? inputs;
  return [
    (!splitsPair || isPart(first, text)) && passage(text, first),
    splitsPair && passage(inputs.text_pair, second),
  ];
}

/** Where windows overlap, the one of more `weight` keeps the text that they share. */
function spansOf(shades) {
  // Each window of a text meets every window of its pair.
  const byStart = new Map();
  for (const shade of shades) {
    if (!(byStart.get(shade.start)?.weight >= shade.weight)) byStart.set(shade.start, shade);
  }
  const spans = [...byStart.values()];
  const heaviest = spans.reduce((best, span) => (span.weight > best.weight ? span : best));
  return spans.map((span, index) => {
    const next = spans[index + 1];
    const end = next?.weight > span.weight ? Math.min(span.end, next.start) : span.end;
    return { ...span, end, isKey: span === heaviest };
  });
}
