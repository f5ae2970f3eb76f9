// How many tokens the draft has, against the model's limit.

import { whole } from "../lib/format.js";
import { debounce } from "../lib/timers.js";
import { toRequest } from "../state/draft.js";
import { statusLine } from "./status.js";

const NOT_LOADED = "Generate loads this model, and downloads it the first time.";

/** @param {Store} store @param {Api} api */
export function tokenCount(store, api) {
  let asked = 0;

  async function recount() {
    const mine = ++asked;
    let request;
    try {
      request = toRequest({ ...store.state.draft, lanes: [], wrongPercent: null }, store.settings);
      const count = await api.call("count", { request: { ...request, lanes: null } });
      if (mine !== asked) return;
      if (!count) return store.say("count", NOT_LOADED);
      store.update({ thinker: count.thinks ? request.model : null });
      const { context, question, limit } = count;
      const total = context + question + count.new;
      const system = count.protected ? `, ${whole(count.protected)} protected` : "";
      const over = `With the question and the answer, ${whole(total)} tokens pass the limit of ${whole(limit)}.`;
      if (total > limit) store.say("count", over, "error");
      else store.say("count", `${whole(context)} tokens${system}`);
    } catch (error) {
      // What is wrong with a setting, Generate says.
      if (mine === asked) store.say("count", request ? /** @type {Error} */ (error).message : "", "error");
    }
  }

  const later = debounce(recount, 400);
  store.watch(
    ({ draft }) => [
      draft.model,
      draft.system,
      draft.context,
      draft.question,
      draft.answer_prefix,
      draft.image,
      draft.max_new_tokens,
      draft.question_visible,
      draft.thinking,
      draft.context_ids,
      draft.question_ids,
      draft.forced_ids,
    ],
    later,
  );
  // A run that has begun has loaded its model.
  store.watch(
    ({ comparison }) => [comparison],
    ({ status }) => status.count?.text === NOT_LOADED && later(),
  );
  return statusLine(store, "count", "token-count", true);
}
