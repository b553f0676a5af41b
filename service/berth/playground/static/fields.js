// The controls of a form. Each is `{node, control, label, read}`. A text also has `required` and
// `texts`, and a list has `item`, the word for one of its items.

import { element } from "./dom.js";

let made = 0;

function labelled(label, control, { note, button } = {}) {
  control.id = `field-${++made}`;
  const title = element("label", { htmlFor: control.id }, [
    label,
    note && element("span", { className: "aside" }, ` ${note}`),
  ]);
  return element("div", { className: "field" }, [title, control, button]);
}

const isVisible = (text) => /[^\s\p{Cc}\p{Cf}]/u.test(text);

/** A text with nothing to see in it reads as empty. */
function textField(control, label, { optional = false, ...extras }) {
  const node = labelled(label, control, { note: optional && "optional", ...extras });
  const { read = () => (isVisible(control.value) ? control.value : "") } = extras;
  return { node, control, label, required: !optional, read, texts: read };
}

const area = (value, rows) => element("textarea", { value, rows, dir: "auto", spellcheck: false });

export const text = (label, value, { rows = 4, ...options } = {}) =>
  textField(area(value, rows), label, options);

export const line = (label, value, options = {}) =>
  textField(element("input", { type: "text", value, dir: "auto" }), label, options);

/** A line with `{}` in it, which the model never sees. */
export function template(label, value, options) {
  const field = line(label, value, options);
  return { ...field, texts: () => field.read().split("{}") };
}

function list(label, value, split, { rows = 4, item, ...options }) {
  const control = area(value, rows);
  const read = () =>
    split(control.value)
      .map((value) => value.trim())
      .filter(isVisible);
  return { ...textField(control, label, { read, ...options }), item };
}

/** Reads as a list, of the lines that are not blank. */
export function lines(label, values, options = {}) {
  const split = (value) => value.split("\n");
  return list(label, values.join("\n"), split, { note: "one to a line", item: "Text", ...options });
}

// A label in quotes, or else all up to the next separator. Those of CJK and Arabic count too.
const LABEL = / *["“]([^"”\n]+)["”] *(?=[,;，；、،\n]|$)|[^,;，；、،\n]+/g;

/** Reads as a list. Commas, semicolons and lines separate labels, except within quotes. */
export function labelList(values) {
  const split = (value) => Array.from(value.matchAll(LABEL), ([all, quoted]) => quoted ?? all);
  const note = 'split at commas and lines, except in "quotes"';
  return list("Labels", values.join(", "), split, { note, item: "Label", rows: 1 });
}

/** A text, with a button that writes `token` in place of the selection. */
export function textWithToken(label, value, token) {
  const control = area(value, 4);
  const onclick = () => {
    control.focus();
    // Unlike `setRangeText`, this can be undone, which brings back the text that it replaced.
    document.execCommand("insertText", false, token);
  };
  const button = element("button", { type: "button", onclick }, `Insert ${token}`);
  return textField(control, label, { button });
}

/** While it is off, it is left out of the request. */
export function toggle(label) {
  const control = element("input", { type: "checkbox" });
  const node = element("label", { className: "toggle" }, [control, label]);
  return { node, control, label, read: () => control.checked || undefined };
}

function setting(label, control, read) {
  const node = labelled(label, control);
  node.classList.add("setting");
  return { node, control, label, read };
}

/** A number up to 1. At 0 it is left out of the request, so that the task's default holds. */
export function fraction(label) {
  const control = element("input", { type: "range", min: 0, max: 1, step: 0.01, value: 0 });
  const read = () => control.valueAsNumber || undefined;
  const field = setting(label, control, read);
  const shown = field.node.appendChild(element("span", { ariaHidden: "true" }));
  const redraw = () => {
    shown.textContent = control.ariaValueText = read()?.toFixed(2) ?? "default";
  };
  return { ...field, redraw };
}

/** `choices` has the words for each value. An empty value is left out of the request. */
export function menu(label, choices) {
  const options = Object.entries(choices).map(([value, words]) => new Option(words, value));
  const control = element("select", {}, options);
  return setting(label, control, () => control.value || undefined);
}
