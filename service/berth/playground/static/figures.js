// The parts that results are drawn from.

import { element } from "./dom.js";

const ROWS_IN_SIGHT = 10;
const FOLDED_CHARACTERS = 120;
const FIRST_HUE = 80; // Amber and then blue, since red or green would pass judgement on a label.
const GOLDEN_ANGLE = 137.5; // However many hues are taken, they stay far apart.

/** Gives each label's hue, by its place in `labels`, so that no result can change it. */
export const huesOf = (labels) => (label) => FIRST_HUE + GOLDEN_ANGLE * labels.indexOf(label);

/** Never rounded to certainty. */
export function percent(confidence) {
  if (confidence > 0.999) return ">99.9%";
  return confidence < 0.001 ? "<0.1%" : `${(confidence * 100).toFixed(1)}%`;
}

function styled(node, properties) {
  for (const [name, value] of Object.entries(properties)) {
    if (value !== undefined) node.style.setProperty(`--${name}`, value);
  }
  return node;
}

/** A long name shows its first lines, and unfolds on a click. */
function bar({ name, value, figure = percent(value), chosen, number, tag, hue }) {
  const title = element("span", {}, [
    number && element("span", { className: "number" }, String(number)),
    element("bdi", { className: "name" }, name),
  ]);
  const isLong = name.length > FOLDED_CHARACTERS;
  const row = element("li", { className: chosen ? "chosen" : "" }, [
    element("div", {}, [
      isLong ? element("details", { className: "fold" }, element("summary", {}, title)) : title,
      tag && element("bdi", { className: "tag" }, tag),
    ]),
    element("span", { className: "figure" }, figure),
    element("span", { className: "track" }),
  ]);
  return styled(row, { value: Math.max(value, 0), hue });
}

/** A bar for each row. Those after the first few are made when they are asked for. */
export function bars(rows) {
  const list = (some) => element("ol", { className: "bars" }, some.map(bar));
  const rest = rows.slice(ROWS_IN_SIGHT);
  const more = element("details", {}, element("summary", {}, `${rest.length} more`));
  more.addEventListener("toggle", () => more.append(list(rest)), { once: true });
  return element("div", {}, [list(rows.slice(0, ROWS_IN_SIGHT)), rest.length && more]);
}

/**
 * The text with `spans` marked, which are in order. One with a `filling` shows that instead, one
 * with a `strength` is shaded so deeply, and one that `isKey` is the one to scroll to.
 */
export function passage(text, spans) {
  // The server counts code points. A string's own indices count an emoji twice.
  const characters = Array.from(text);
  const between = (start, end) => characters.slice(start, end).join("");
  const pieces = [];
  let done = 0;
  for (const { start, end, filling, tag, hue, strength, isKey } of spans) {
    // Tokens that are bytes of one character share its offsets.
    if (end <= done) continue;
    const mark = element("mark", {}, filling ?? between(Math.max(start, done), end));
    if (tag) mark.dataset.tag = tag;
    mark.classList.toggle("shade", strength !== undefined);
    mark.classList.toggle("key", Boolean(isKey));
    pieces.push(between(done, start), styled(mark, { hue, strength }));
    done = end;
  }
  pieces.push(between(done));
  return element("p", { className: "passage", dir: "auto", tabIndex: 0 }, pieces);
}

/** A vector as a row of columns, above and below zero. */
export function strip(vector) {
  const largest = Math.max(...vector.map(Math.abs)) || 1;
  const column = (value) => styled(element("span"), { value: value / largest });
  return element("div", { className: "strip", ariaHidden: "true" }, vector.map(column));
}

export const caption = (words) => element("h3", {}, words);
