// Waiting.

/** @param {number} milliseconds */
export const sleep = (milliseconds) => new Promise((done) => setTimeout(done, milliseconds));

/** @param {() => unknown} action @param {number} milliseconds */
export function debounce(action, milliseconds) {
  let timer = 0;
  const later = () => {
    later.cancel();
    timer = setTimeout(action, milliseconds);
  };
  later.cancel = () => clearTimeout(timer);
  return later;
}
