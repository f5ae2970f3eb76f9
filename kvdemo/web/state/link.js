// A request inside a link: #r= and its JSON, deflated, in URL-safe base64. The fragment never reaches a server.

import { through } from "../lib/bytes.js";

const LONGEST = 8000; // characters that chat programs and mail pass on whole
// What a link that is too long gives up, in this order.
const PARTS = /** @type {const} */ ([
  ["the picture", ["image"]],
  ["the context", ["context", "context_ids"]],
  ["the system prompt", ["system"]],
  ["the question", ["question", "question_ids", "answer_prefix", "expected", "forced_ids"]],
]);
const NO_SYSTEM = "system_omitted"; // marks a link that left it out, since older links have no `system` either

/**
 * The link, and the parts that it had to leave out. It never copies the page's query, which can hold an access token.
 * @param {RunRequest} request @param {string | null} home the page's public address, if it is not this one
 */
export async function makeLink(request, home) {
  /** @type {Partial<RunRequest>} */
  const held = { ...request };
  const address = async () => {
    const deflated = await through(JSON.stringify(held), new CompressionStream("deflate"));
    return `${home ?? location.origin + location.pathname}#r=${deflated.toBase64({ alphabet: "base64url", omitPadding: true })}`;
  };
  const omitted = [];
  for (const [part, names] of PARTS) {
    if ((await address()).length <= LONGEST) break;
    if (names.some((name) => held[name]?.length)) omitted.push(part);
    for (const name of names) if (held[name]?.length) delete held[name];
    if (request.system && !held.system) Object.assign(held, { [NO_SYSTEM]: true });
  }
  return { url: await address(), omitted };
}

/** The request in a fragment, and the parts that its link left out.
 * @param {string} fragment @returns {Promise<{request: Partial<RunRequest>, omitted: string[]}>} */
export async function readLink(fragment) {
  try {
    const bytes = Uint8Array.fromBase64(fragment.slice("#r=".length), { alphabet: "base64url" });
    const text = new TextDecoder().decode(await through(bytes, new DecompressionStream("deflate")));
    const { [NO_SYSTEM]: noSystem, ...request } = JSON.parse(text);
    const lacking = PARTS.filter(([, [name]]) => (name === "system" ? noSystem : !(name in request)));
    return { request, omitted: lacking.map(([part]) => part) };
  } catch {
    throw new Error("The link is damaged, perhaps cut short. Ask for it again.");
  }
}
