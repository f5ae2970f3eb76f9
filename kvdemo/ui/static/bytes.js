// Typed arrays to and from base64.

export function unpack(text, Kind = Uint8Array) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = binary.charCodeAt(at);
  return new Kind(bytes.buffer);
}

export function pack(array) {
  const bytes = new Uint8Array(array.buffer, array.byteOffset, array.byteLength);
  let binary = "";
  for (let at = 0; at < bytes.length; at += 8192) binary += String.fromCharCode(...bytes.subarray(at, at + 8192));
  return btoa(binary);
}

/** One byte per bit, the highest bit first. */
export function unpackBits(text, length) {
  const bytes = unpack(text);
  return new Uint8Array(length).map((_, at) => (bytes[at >> 3] >> (7 - (at & 7))) & 1);
}

export function splitRows(array, width) {
  return Array.from({ length: array.length / width }, (_, at) => array.subarray(at * width, (at + 1) * width));
}
