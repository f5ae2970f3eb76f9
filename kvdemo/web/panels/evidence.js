// The Results tab. The server draws it, when it is first opened.

import { fill, h, hint } from "../lib/dom.js";

/** @param {Store} store @param {Api} api */
export function evidencePanel(store, api) {
  const body = h("div");
  let asked = false;

  async function load() {
    asked = true;
    fill(body, hint("Drawing the charts…"));
    const html = await api.text("evidence.html").catch(() => null);
    if (html) {
      body.innerHTML = html; // the package's own, escaped by the server
    } else {
      asked = false;
      fill(body, hint("The server did not answer. Open this tab again to retry."));
    }
  }

  store.watch(
    ({ tab }) => [tab],
    ({ tab }) => tab === "evidence" && !asked && load(),
  );
  return [h("h2", {}, "Every strategy on real questions"), body];
}
