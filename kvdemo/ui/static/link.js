// A request inside a link: #r= and its JSON, deflated, in URL-safe base64. The fragment never reaches a server.

import { pack, unpack } from "./bytes.js";

const LONGEST = 8000; // characters that chat programs and mail pass on whole
const PROMPT = ["context", "question", "answer_prefix", "image", "context_ids", "question_ids", "forced_ids"];

const through = async (bytes, stream) => new Uint8Array(await new Response(new Blob([bytes]).stream().pipeThrough(stream)).arrayBuffer());

async function address(request) {
  const bytes = await through(JSON.stringify(request), new CompressionStream("deflate"));
  return `${location.href.split("#")[0]}#r=${pack(bytes).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "")}`;
}

/** `whole` is false where the prompt had to be left out. */
export async function makeLink(request) {
  const url = await address({ format: 1, ...request });
  if (url.length <= LONGEST) return { url, whole: true };
  return { url: await address({ format: 1, ...Object.fromEntries(Object.entries(request).filter(([name]) => !PROMPT.includes(name))) }), whole: false };
}

/** The request in the page's address, or null. `whole` is false where it has no prompt. */
export async function readLink() {
  if (!location.hash.startsWith("#r=")) return null;
  try {
    const bytes = unpack(location.hash.slice(3).replaceAll("-", "+").replaceAll("_", "/"));
    const request = JSON.parse(new TextDecoder().decode(await through(bytes, new DecompressionStream("deflate"))));
    return { request, whole: PROMPT.some((name) => request[name]?.length) };
  } catch {
    throw new Error("The link is damaged, perhaps cut short. Ask for it again.");
  }
}
