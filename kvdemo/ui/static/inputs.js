// Under the prompt: its token count, uploads, and what a loaded request carries besides.

import { Status, button, debounce, fileButton, fill, h, row, whole } from "./dom.js";

export function inputs(form, server, status) {
  const count = new Status("token-count");
  const chips = h("span", { class: "kv-row" });
  let asked = 0;

  const recount = debounce(async () => {
    const mine = ++asked;
    try {
      const { request } = form;
      const { context, question, limit } = await server.call("count", { request: { ...request, lanes: null } });
      const text = `${whole(context)} tokens of context and ${whole(question)} after it; the limit is ${whole(limit)}`;
      if (mine === asked) count.say(text, context + question >= limit ? "error" : "idle");
    } catch (error) {
      if (mine === asked) count.fail(error.message);
    }
  }, 400);

  function drawChips() {
    const drop = (change) => () => (change(), form.changed("prompt"));
    const thumbnail = form.image?.startsWith("data:image/") && h("img", { src: form.image, alt: "The picture" });
    fill(
      chips,
      form.image && button([thumbnail, "Remove the picture"], drop(() => (form.image = null)), { id: "remove-picture", class: "kv-chip" }),
      Object.keys(form.extras).map((name) => button(`Drop ${name}`, drop(() => delete form.extras[name]), { title: "The loaded request sets this" })),
    );
  }

  const take = (kind, use) =>
    status.guard(async (file) => {
      status.busy(`Reading ${file.name}`);
      use(await server.upload(kind, file));
      status.say(`Loaded ${file.name}.`);
    });
  const setContext = (context) => (delete form.extras.context_ids, form.set({ context, example: null }));
  const setPicture = (image) => ((form.image = image), form.changed("prompt"));

  form.addEventListener("prompt", () => (drawChips(), recount()));
  return row(
    fileButton("Upload a context", "upload-context", ".txt,.md,.markdown,.pdf,text/*", take("document", setContext)),
    fileButton("Add a picture", "upload-picture", "image/*", take("picture", setPicture)),
    chips,
    count.element,
  );
}
