// Which follow-up questions belong on the list: each once, and only for as long as the text that they ask about.

/** Whether two questions differ in nothing but case, spaces and their last mark. @param {string[]} questions */
export const alike = (...questions) =>
  new Set(questions.map((text) => text.toLowerCase().replace(/\s+|[?!.]\s*$/g, ""))).size === 1;

/** Empty the list when its text or picture is replaced. A text that is only edited keeps it. @param {Store} store */
export function dropWithTheirText(store) {
  /** The draft in which the list last changed. */
  let listed = store.state.draft;
  store.watch(
    ({ draft }) => [draft.followUps, draft.context, draft.image],
    ({ draft }) => {
      if (draft.followUps !== listed.followUps) listed = draft;
      if (!draft.followUps.length || (draft.image === listed.image && survives(listed.context, draft.context))) return;
      store.update({ draft: { ...draft, followUps: [] }, waiting: [] });
      store.say("input", "Removed the follow-up questions, which were about the earlier text.");
    },
  );
}

/** Whether at least half of a text's pairs of words are still in its later version. @param {string} text @param {string} later */
function survives(text, later) {
  /** @param {string} one */
  const pairsOf = (one) =>
    (one.match(/\p{sc=Han}|[\p{L}\p{N}]+/gu) ?? []).map((word, at, all) => `${all[at - 1]} ${word}`);
  if (later.includes(text)) return true;
  const [pairs, now] = [pairsOf(text), new Set(pairsOf(later))];
  return 2 * pairs.filter((pair) => now.has(pair)).length >= Math.max(1, pairs.length);
}
