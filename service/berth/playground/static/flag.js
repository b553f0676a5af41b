// The control for `flag`: a box to tick for each label.

import { counted, element } from "./dom.js";

const LABELS_IN_SIGHT = 12;

/** The control's state in which `labels` are ticked, unless the version stores its own. */
export const flagging = (model, labels) => (model.defaults.flag ? [] : [[model.id, labels]]);

/**
 * The boxes start as the version's stored `flag`, which the request leaves out. The state lists the
 * changes by model, so that one model's ticks never turn off another's guardrail.
 */
export function flagField() {
  const legend = element("legend", {}, [
    "Flag",
    element("span", { className: "aside" }, " looks for these labels in each paragraph"),
  ]);
  const control = element("fieldset", { className: "flags", value: [] }, legend);
  let id, stored;
  let boxes = [];

  const ticked = () => boxes.filter((box) => box.checked).map((box) => box.value);
  const isAsStored = () => boxes.every((box) => box.checked === stored.includes(box.value));
  const read = () => (isAsStored() ? undefined : ticked());

  function offer(labels) {
    boxes = labels.map((value) => element("input", { type: "checkbox", value }));
    const choice = (box) => element("label", {}, [box, element("bdi", {}, box.value)]);
    const choices = element("div", {}, boxes.map(choice));
    const summary = element("summary", {}, counted(labels.length, "label"));
    const isLong = labels.length > LABELS_IN_SIGHT;
    control.replaceChildren(legend, isLong ? element("details", {}, [summary, choices]) : choices);
  }

  function redraw(model, fields) {
    [id, stored] = [model.id, model.defaults.flag ?? []];
    const labels = [...new Set(model.defaults.labels ?? fields.labels?.read() ?? model.labels)];
    // Only on a change, as a box may have the focus.
    if (JSON.stringify(labels) !== JSON.stringify(boxes.map((box) => box.value))) offer(labels);
    const wanted = new Map(control.value).get(id) ?? stored;
    for (const box of boxes) box.checked = wanted.includes(box.value);
  }

  control.oninput = () => (control.value = [...new Map(control.value).set(id, read())]);
  return { node: control, control, label: "Flag", read, redraw, showsStored: true };
}
