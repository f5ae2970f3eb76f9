// Filling the page from elsewhere: an example, a link, a saved file, or a draft that one of those replaced.

import { listed } from "../lib/format.js";
import { fromPage } from "../runs/pages.js";
import { markBorrowed } from "../state/borrowed.js";
import { exampleIn } from "../state/derived.js";
import { fromForm } from "../state/draft.js";
import { readLink } from "../state/link.js";
import { exampleDraft } from "./editing.js";

export class Opening {
  /** @param {Store} store @param {Api} api @param {Editing} editing @param {Comparing} comparing */
  constructor(store, api, editing, comparing) {
    this.store = store;
    this.api = api;
    this.editing = editing;
    this.comparing = comparing;
    // An example follows the chosen model, if it was recorded with that too.
    store.watch(
      ({ draft }) => [draft.model],
      ({ draft, comparison }) => {
        const recorded = store.settings.recordings[exampleIn(draft, store.settings)] ?? {};
        if (comparison && draft.model in recorded && !comparing.running) comparing.showExample();
      },
    );
  }

  /** The chosen model stays, unless it is one that an example brought, or this example needs its own.
   * It resolves once the recording is on the board. @param {number} index */
  example(index) {
    const { state, settings } = this.store;
    const [draft, { model }] = [exampleDraft(index, settings), state.draft];
    const brought = settings.examples.some((example) => example.own_model && example.request.model === model);
    const stays = this.#offers(model) && !brought && !settings.examples[index].own_model;
    this.api.dropUploads();
    this.#load(stays ? { ...draft, model } : draft, null);
    return this.comparing.showExample();
  }

  undo() {
    const last = this.editing.undo();
    if (!last) return;
    this.api.dropUploads();
    this.store.say("input");
    this.comparing.show(last.comparison ?? null);
  }

  /** Open the link in the address, if there is one. Returns whether there was. */
  async link(arriving = false) {
    const { store } = this;
    const { hash } = location;
    if (!hash.startsWith("#r=")) return false;
    // It leaves the address, so that a reload keeps later edits. Only the Hub's frame gets it back from its parent.
    history.replaceState(null, "", location.pathname + location.search);
    if (arriving && parent !== window && hash === store.state.link) return false;
    this.api.dropUploads();
    const { request, omitted } = await readLink(hash);
    const checked = await this.api.call("check", { request: { ...request, context: request.context || " " } });
    // Older links leave out the whole prompt or nothing, so they do not tell whether there was a picture.
    const lacking = omitted.includes("the question") ? ["the prompt"] : omitted;
    const news = lacking.length
      ? `Restored from a link that had no room for ${listed(lacking)}.`
      : "Restored from a link.";
    this.#loadRequest({ ...checked, request: { ...checked.request, context: request.context ?? "" } }, news);
    store.update({ link: hash });
    return true;
  }

  /** A report, or a request on its own. @param {File} file */
  async file(file) {
    const opened = await this.api.openFile(file);
    if ("request" in opened) return this.#loadRequest(opened, `Loaded the request from ${file.name}.`);
    // A report keeps its own model even if that cannot run here, so that no other model's answers pass for its.
    const { comparison, draft } = fromPage(opened, file.name, (form) => this.#draftOf(form));
    this.#load(draft, comparison);
    this.store.say("run", `Opened ${file.name}; no model ran.${this.#notOffered(draft.model)}`, "done");
  }

  /** Where it names no model that is offered, the chosen one stays. @param {Form} form @param {string} news */
  #loadRequest({ request, slider }, news) {
    const { state, settings } = this.store;
    const chosen = this.#offers(state.draft.model) ? state.draft.model : settings.models[0].name;
    const warning = request.model ? this.#notOffered(request.model) : "";
    this.#load(this.#draftOf({ request: { ...request, model: request.model || chosen }, slider }), null);
    if (warning) this.editing.edit({ model: chosen });
    this.store.say("run", `${news}${warning}${warning && " The model that was chosen here stays."}`, "done");
  }

  /** @param {Form} form */
  #draftOf(form) {
    const { settings, state } = this.store;
    return markBorrowed(fromForm(form, state.draft.percent), settings);
  }

  /** @param {Draft} draft @param {Comparison | null} comparison */
  #load(draft, comparison) {
    this.editing.replace(draft);
    this.comparing.show(comparison);
    this.store.say("input");
    this.store.say("link");
    this.store.update({ tab: "compare" });
  }

  /** @param {string} model */
  #notOffered(model) {
    return this.#offers(model) ? "" : ` It names the model ${model}, which this page does not offer.`;
  }

  /** @param {string} model */
  #offers(model) {
    return this.store.settings.models.some(({ name }) => name === model);
  }
}
