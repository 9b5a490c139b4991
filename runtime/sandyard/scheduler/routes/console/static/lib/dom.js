// Builds elements. All text goes through here, and so is always shown as text.

// Control characters other than tab and newline, and those that hide or reorder the text around them.
const HIDDEN = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff]/g;
const COLOUR_CODE = /(\x1b\[[0-9;?]*[A-Za-z])/;

/** Return text with its control characters written as escapes, such as `\x1b`. */
export function printable(text) {
  return String(text).replace(HIDDEN, (character) => {
    const hex = character.charCodeAt(0).toString(16);
    return character === "\r" ? "\\r" : hex.length > 2 ? `\\u${hex.padStart(4, "0")}` : `\\x${hex.padStart(2, "0")}`;
  });
}

/** Create an element. An attribute named `on…` is a listener, and one that is false or null is left out. */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : printable(value));
  }
  return fill(element, children);
}

/** Replace an element's children, and return it. Arrays are flattened, and false, null and "" are left out. */
export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child !== false && child != null && child !== "")
      element.append(child instanceof Node ? child : printable(child));
  }
  return element;
}

/** Return a program's output as children, with its escape codes dimmed so that the rest stays readable. */
export function output(text) {
  const pieces = String(text).replaceAll("\r\n", "\n").split(COLOUR_CODE);
  return pieces.map((piece, index) => (index % 2 ? h("span", { class: "escape" }, piece) : piece));
}

/** Return a labelled `<select>` of `[value, text]` pairs. */
export function select(label, name, options, chosen) {
  const items = options.map(([value, text]) => h("option", { value, selected: value === chosen }, text));
  return h("label", { class: "field" }, h("span", {}, label), h("select", { name }, items));
}

/** Return a list of `[name, value]` pairs, without those that have no value. */
export function facts(pairs) {
  const items = pairs
    .filter(([, value]) => value)
    .map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value)));
  return h("dl", { class: "facts" }, items);
}

/** Return a table around a `<tbody>`. On a narrow screen its headings are hidden, and its rows wrap. */
export function table(headings, body) {
  const head = h(
    "tr",
    {},
    headings.map((heading) => h("th", { scope: "col" }, heading)),
  );
  return h("div", { class: "card" }, h("table", {}, h("thead", {}, head), body));
}

export function row(...cells) {
  return h(
    "tr",
    {},
    cells.map((cell) => h("td", {}, cell)),
  );
}
