// A task's fields together, with what was typed in them before a reload.

import { element } from "./dom.js";
import { recall, remember } from "./saved.js";

const forms = new Map(); // By task, so that one text can be tried on several models.

export function formOf(task) {
  if (!forms.has(task.id)) forms.set(task.id, new Form(task));
  return forms.get(task.id);
}

const stateOf = (control) => (control.type === "checkbox" ? "checked" : "value");

class Form {
  #place;
  #model;
  #otherDraft; // What the fields held before the last swap.
  #mistake = element("p", { id: "mistake", className: "notice error", role: "alert" });

  constructor(task) {
    this.#place = `form ${task.id}`;
    this.fields = task.fields();
    this.nodes = Object.values(this.fields).map((field) => field.node);
    const { draft = {}, otherDraft = {}, showsExample = false } = recall(this.#place) ?? {};
    this.#draft = draft;
    this.#otherDraft = otherDraft;
    this.showsExample = showsExample;
  }

  /** Shows the fields that suit a version. Those of its stored defaults hide, so that they hold. */
  adaptTo(model) {
    this.#model = model;
    this.#redraw();
  }

  /** For the request. A hidden field is left out. */
  get values() {
    return Object.fromEntries(this.#shown.map(([key, field]) => [key, field.read()]));
  }

  /** All that the model will read. */
  get texts() {
    return this.#shown.flatMap(([, field]) => field.texts?.() ?? []).filter(Boolean);
  }

  /** The label of the first text that is required and blank. */
  get missing() {
    return this.#shown.find(([, field]) => field.required && !field.read().length)?.[1].label;
  }

  /** Changes to the example, or back. Each of the two drafts keeps what was typed in it. */
  swapDrafts(example) {
    const draft = this.#draft;
    const typed = Object.entries(this.#otherDraft).filter(
      ([, state]) => typeof state === "string" && state, // Ticked labels were another model's.
    );
    const edited = { ...example, ...Object.fromEntries(typed) };
    this.#draft = this.showsExample ? this.#otherDraft : edited;
    this.#otherDraft = draft;
    this.showsExample = !this.showsExample;
    this.changed();
  }

  changed() {
    this.#redraw();
    const { showsExample } = this;
    remember(this.#place, { draft: this.#draft, otherDraft: this.#otherDraft, showsExample });
  }

  /** Writes a mistake's `words` under its `field`. With no mistake, the last one goes. */
  showMistake({ field, words = "" } = {}) {
    for (const { control } of Object.values(this.fields)) {
      const isWrong = control === field?.control;
      control.ariaInvalid = isWrong ? "true" : null;
      if (isWrong) control.setAttribute("aria-describedby", this.#mistake.id);
      else control.removeAttribute("aria-describedby");
    }
    // A screen reader would repeat an alert that is written again.
    if (this.#mistake.textContent !== words) this.#mistake.textContent = words;
    if (!field) this.#mistake.remove();
    else if (!field.node.contains(this.#mistake)) field.node.append(this.#mistake);
  }

  get #shown() {
    return Object.entries(this.fields).filter(([, field]) => !field.node.hidden);
  }

  get #draft() {
    const state = ([key, { control }]) => [key, control[stateOf(control)]];
    return Object.fromEntries(Object.entries(this.fields).map(state));
  }

  set #draft(states) {
    for (const [key, { control }] of Object.entries(this.fields)) {
      if (key in states) control[stateOf(control)] = states[key];
    }
  }

  #redraw() {
    const model = this.#model;
    for (const [key, { node, showsStored, suits, redraw }] of Object.entries(this.fields)) {
      node.hidden = (key in model.defaults && !showsStored) || suits?.(model) === false;
      redraw?.(model, this.fields);
    }
  }
}
