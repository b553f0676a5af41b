// The controls of a form. Each is `{node, read}`; a text also has `label` and `required`.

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

function textField(control, label, { optional = false, read = () => control.value, ...extras }) {
  const node = labelled(label, control, { note: optional && "optional", ...extras });
  return { node, label, required: !optional, read };
}

const area = (value, rows) => element("textarea", { value, rows, dir: "auto", spellcheck: false });

export const text = (label, value, { rows = 4, ...options } = {}) =>
  textField(area(value, rows), label, options);

export const line = (label, value, options = {}) =>
  textField(element("input", { type: "text", value, dir: "auto" }), label, options);

/** Reads as a list, of the lines that are not blank. */
export function lines(label, values, options = {}) {
  const control = area(values.join("\n"), 4);
  const read = () => control.value.split("\n").map((value) => value.trim()).filter(Boolean);
  return textField(control, label, { note: "one to a line", read, ...options });
}

/** A text, with a button that writes `token` in place of the selection. */
export function textWithToken(label, value, token) {
  const control = area(value, 4);
  const onclick = () => {
    control.setRangeText(token, control.selectionStart, control.selectionEnd, "end");
    control.focus();
    control.dispatchEvent(new Event("input", { bubbles: true }));
  };
  const button = element("button", { type: "button", onclick }, `Insert ${token}`);
  return textField(control, label, { button });
}

/** Reads as `value` when it is on, and is otherwise left out of the request. */
export function toggle(label, value = true) {
  const control = element("input", { type: "checkbox" });
  const node = element("label", { className: "toggle" }, [control, label]);
  return { node, read: () => (control.checked ? value : undefined) };
}

/** A number from 0 to 1. */
export function fraction(label, value) {
  const control = element("input", { type: "range", min: 0, max: 1, step: 0.05, value });
  const shown = element("span", { ariaHidden: "true" }, value.toFixed(2));
  control.oninput = () => (shown.textContent = control.valueAsNumber.toFixed(2));
  const node = labelled(label, control);
  node.classList.add("fraction");
  node.append(shown);
  return { node, read: () => control.valueAsNumber };
}
