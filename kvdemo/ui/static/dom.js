// Elements and wording. Text only ever enters the page as text nodes.

/** An element. Keys that start with "on" add listeners; children may be strings, nodes, arrays or nothing. */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, ...children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(2).filter((child) => child || child === 0));
  return element;
}

export const button = (text, onclick, more = {}) => h("button", { type: "button", onclick, ...more }, text);
export const field = (text, control) => h("label", { class: "kv-field" }, h("span", {}, text), control);
export const row = (...children) => h("div", { class: "kv-row" }, ...children);
export const hint = (...children) => h("p", { class: "kv-hint" }, ...children);
export const fold = (id, title, ...children) => h("details", { id }, h("summary", {}, title), ...children);
export const numberInput = (value, more = {}) => h("input", { type: "number", value, ...more });

/** `choices` are [value, text] pairs. */
export function setChoices(element, choices, chosen = element.value) {
  fill(element, choices.map(([value, text]) => h("option", { value, selected: String(value) === String(chosen) }, text)));
  return element;
}

export function table(header, rows) {
  const line = (tag) => (cells) => h("tr", {}, cells.map((cell) => h(tag, {}, cell)));
  return h("table", { class: "kv-table" }, line("th")(header), rows.map(line("td")));
}

/** A line for progress and errors, which screen readers announce. */
export class Status {
  element = h("p", { class: "kv-status", role: "status" });

  constructor(id) {
    if (id) this.element.id = id;
  }

  say(text = "", state = "idle") {
    if (this.element.textContent !== text) this.element.textContent = text;
    this.element.dataset.state = state;
  }

  busy(text, fraction = 0) {
    this.say(fraction ? `${text}, ${percent(fraction)}` : text, "busy");
  }

  fail(text) {
    this.say(text, "error");
  }

  /** Wrap an action, so that its failure is shown here. */
  guard(action) {
    return async (...given) => {
      try {
        return await action(...given);
      } catch (error) {
        this.fail(error.message);
      }
    };
  }
}

export function fileButton(text, id, accept, onFile) {
  const input = h("input", { type: "file", id, accept, hidden: true });
  input.addEventListener("change", () => {
    const [file] = input.files;
    input.value = ""; // so that the same file can be chosen again
    if (file) onFile(file);
  });
  return [button(text, () => input.click()), input];
}

export function download(name, content, type) {
  const href = URL.createObjectURL(new Blob([content], { type }));
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export function debounce(action, milliseconds) {
  let timer;
  const later = () => {
    later.cancel();
    timer = setTimeout(action, milliseconds);
  };
  later.cancel = () => clearTimeout(timer);
  return later;
}

export const sleep = (milliseconds) => new Promise((done) => setTimeout(done, milliseconds));
export const range = (length) => Array.from({ length }, (_, index) => index);
export const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
export const percent = (share, digits = 0) => `${(100 * share).toFixed(digits)}%`;
export const whole = (number) => number.toLocaleString("en-US");
export const size = (bytes) => (bytes < 1e5 ? `${(bytes / 1e3).toFixed(1)} kB` : `${(bytes / 1e6).toFixed(bytes < 1e6 ? 2 : 1)} MB`);
export const quoted = (token) => `“${token.replaceAll("\n", "↵").replaceAll("\t", "⇥")}”`;
