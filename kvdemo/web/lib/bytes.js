// Typed arrays to and from base64.

/** @param {string} text */
export function unpack(text) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = binary.charCodeAt(at);
  return bytes;
}

/** @param {ArrayBufferView} array */
export function pack(array) {
  const bytes = new Uint8Array(array.buffer, array.byteOffset, array.byteLength);
  let binary = "";
  for (let at = 0; at < bytes.length; at += 8192) binary += String.fromCharCode(...bytes.subarray(at, at + 8192));
  return btoa(binary);
}

/** One byte per bit, the highest bit first. @param {string} text @param {number} length */
export function unpackBits(text, length) {
  const [bytes, bits] = [unpack(text), new Uint8Array(length)];
  for (let at = 0; at < length; at++) bits[at] = (bytes[at >> 3] >> (7 - (at & 7))) & 1;
  return bits;
}

/** @param {BlobPart} bytes @param {GenericTransformStream} stream such as a CompressionStream */
export async function through(bytes, stream) {
  return new Uint8Array(await new Response(new Blob([bytes]).stream().pipeThrough(stream)).arrayBuffer());
}

/** @param {Uint8Array} array @param {number} width */
export function splitRows(array, width) {
  return Array.from({ length: array.length / width }, (_, at) => array.subarray(at * width, (at + 1) * width));
}
