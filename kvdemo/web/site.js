// The page as static files: kvdemo/server/site.py. Only the source of its data differs from a server's page.

import { through } from "./lib/bytes.js";
import { h } from "./lib/dom.js";
import { mount } from "./main.js";

const NO_MODEL =
  "This copy of the page has recordings but no model. To run your own text, follow the steps above Generate.";

/** A page opened from file:// may fetch nothing, so each file is a script that hands over its text, compressed.
 * @param {string} name @returns {Promise<string>} */
async function text(name) {
  const zipped = await new Promise((resolve, reject) => {
    const script = h("script", {
      src: `data/${name}.js`,
      onload: ({ target }) => resolve(target.content),
      onerror: () => reject(new Error(`The file data/${name}.js cannot be reached.`)),
    });
    for (const event of ["load", "error"]) script.addEventListener(event, () => script.remove());
    document.head.append(script);
  });
  return new TextDecoder().decode(await through(Uint8Array.fromBase64(zipped), new DecompressionStream("gzip")));
}

document.body.classList.toggle("dark", matchMedia("(prefers-color-scheme: dark)").matches);
const [page, settings, ownText] = ["kv-page", "settings", "own-text"].map(
  (id) => /** @type {HTMLElement} */ (document.getElementById(id)),
);
const call = async () => JSON.stringify({ error: NO_MODEL });
await mount(page, JSON.parse(settings.textContent ?? ""), { call, submit() {}, text });
page.querySelector(".kv-go")?.before(ownText);
ownText.hidden = false;
