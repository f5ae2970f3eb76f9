// Arrays of bytes: as bits, as rows, and through a stream.

/** One byte per bit, the highest bit first. @param {string} text @param {number} length */
export function unpackBits(text, length) {
  const [bytes, bits] = [Uint8Array.fromBase64(text), new Uint8Array(length)];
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
