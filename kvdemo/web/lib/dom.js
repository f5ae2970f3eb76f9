// Building elements. Text only ever enters the page as text nodes.

/** @typedef {Node | string | number | false | null | undefined} Leaf */
/** @typedef {Leaf | (Leaf | Leaf[])[]} Child */
/** @typedef {Record<string, string | number | boolean | null | undefined | ((event: any) => unknown)>} Attributes */

/**
 * An element. Attributes that are functions become listeners: `onclick` listens for "click".
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag @param {Attributes} attributes @param {Child[]} children
 */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : `${value}`);
  }
  return fill(element, ...children);
}

/** @template {Element} Parent @param {Parent} element @param {Child[]} children */
export function fill(element, ...children) {
  const shown = children.flat(2).filter((child) => child || child === 0);
  element.replaceChildren(...shown.map((child) => (child instanceof Node ? child : `${child}`)));
  return element;
}

/** Leaves the element alone if it has the text already, so that screen readers do not repeat it.
 * @param {Element} element @param {string} text */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Leaves the caret alone if the control has the value already.
 * @param {HTMLInputElement | HTMLTextAreaElement} control @param {string} value */
export function setValue(control, value) {
  if (typed(control) !== value) control.value = value;
}

/** A number box hides text that is no number. This gives "?" for it, so that it is not taken for an empty box.
 * @param {HTMLInputElement | HTMLTextAreaElement} control */
export const typed = (control) => (control.validity.badInput ? "?" : control.value);

/** @param {Child} text @param {() => unknown} onclick @param {Attributes} more */
export const button = (text, onclick, more = {}) => h("button", { type: "button", onclick, ...more }, text);
/** @param {Child} text @param {Child} control */
export const field = (text, control) => h("label", { class: "kv-field" }, h("span", {}, text), control);
/** @param {Child[]} children */
export const row = (...children) => h("div", { class: "kv-row" }, ...children);
/** @param {Child[]} children */
export const hint = (...children) => h("p", { class: "kv-hint" }, ...children);
/** @param {string} id @param {string} title @param {Child[]} children */
export const fold = (id, title, ...children) => h("details", { id }, h("summary", {}, title), ...children);
/** A box of the type "number" would drop the k of 128k and the comma of 1,5 unseen. @param {Attributes} more */
export const numberInput = (more) =>
  h("input", { inputmode: "decimal", class: "kv-number", autocomplete: "off", ...more });

/** @param {HTMLSelectElement} select @param {[string | number, string][]} choices @param {string | number} chosen */
export function setChoices(select, choices, chosen = select.value) {
  const options = choices.map(([value, text]) => h("option", { value, selected: `${value}` === `${chosen}` }, text));
  return fill(select, options);
}

/** @param {string[]} header @param {Child[][]} rows */
export function table(header, rows) {
  /** @param {"th" | "td"} tag @param {Child[]} cells */
  const line = (tag, cells) =>
    h(
      "tr",
      {},
      cells.map((cell) => h(tag, {}, cell)),
    );
  return h(
    "table",
    { class: "kv-table" },
    line("th", header),
    rows.map((cells) => line("td", cells)),
  );
}

/** @param {string} text @param {string} id @param {string | null} accept @param {(file: File) => unknown} onFile */
export function fileButton(text, id, accept, onFile) {
  const input = h("input", { type: "file", id, accept, hidden: true });
  input.addEventListener("change", () => {
    const file = input.files?.[0];
    input.value = ""; // so that the same file can be chosen again
    if (file) onFile(file);
  });
  return [button(text, () => input.click(), { id: `${id}-button` }), input];
}

/** @param {string} name @param {BlobPart} content @param {string} [type] */
export function download(name, content, type) {
  const href = URL.createObjectURL(new Blob([content], { type }));
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Where the layout is one column. styles/ has the same width. */
export const narrow = matchMedia("(max-width: 900px)");
