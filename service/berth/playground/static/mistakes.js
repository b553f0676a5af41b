// Turns the server's refusal of a request into the page's own words about one of its fields.

// The server writes `name[index].part: reason`, and leaves out what does not apply.
const REFUSAL = /^(?<name>\w+)(?:\[(?<index>\d+)\])?(?:\.(?<part>\w+))?(?<colon>:?) (?<reason>.*)/s;

// An option may be refused while an input is read, as in `inputs[0]: labels[1] and ...`.
const BEFORE_OPTION = /^inputs\[\d+\]: (?=\w+\[\d+\])/;

// For reasons that speak of types, or of options that the page names otherwise or does not have.
const REWORDINGS = [
  [/^String should have at most (\d+) characters/, "too long: the limit is $1 characters"],
  [/^(\d+) is over the limit of (\d+)/, "too many: $1, and this server takes $2"],
  [/^masks: (\d+) is over the limit of (\d+)/, "too many masks: $1, and this server takes $2"],
  [/^must /, "this must "],
  [/\bthe template\b/, "the hypothesis"],
  [/ Or set overflow .*/, ""],
];

/** Gives `{field, words}`, or nothing if the reply blames no field of the form. */
export function mistakeIn({ refusal }, task, { fields, values }) {
  const parsed = refusal?.replace(BEFORE_OPTION, "").match(REFUSAL);
  const { name, index, part, colon, reason } = parsed?.groups ?? {};
  if (!reason) return undefined;
  const position = index && Number(index);
  const subject = reason.match(/^the (\w+) /)?.[1]; // As in "inputs[0]: the labels take ...".
  const [key, item] =
    name === "inputs" ? (task.placeOfInput?.(position) ?? [longestOf(values)]) : [name, position];
  const blamed = [part, name === "inputs" && subject, key].find((each) => each in values);
  if (!blamed) return undefined;

  const field = fields[blamed];
  const isOneItem = blamed === key && field.item && item !== undefined;
  const start = isOneItem ? `${field.item} ${item + 1}${colon} ` : "";
  const words = start + REWORDINGS.reduce((said, change) => said.replace(...change), reason);
  return { field, words: words[0].toUpperCase() + words.slice(1).replace(/\.?$/, ".") };
}

/** Of the texts that make one input, the one that is likeliest to be over a limit. */
function longestOf(values) {
  const keys = ["inputs", "text", "text_pair", "question", "context"];
  return keys.filter((key) => key in values).sort((a, b) => values[b].length - values[a].length)[0];
}
