// Waiting.

/** @param {number} milliseconds */
export const sleep = (milliseconds) => new Promise((done) => setTimeout(done, milliseconds));

/** @param {() => unknown} action @param {number} milliseconds */
export function debounce(action, milliseconds) {
  let timer = 0;
  const later = () => {
    later.cancel();
    later.waiting = true;
    timer = setTimeout(() => {
      later.waiting = false;
      action();
    }, milliseconds);
  };
  later.waiting = false;
  later.cancel = () => {
    later.waiting = false;
    clearTimeout(timer);
  };
  return later;
}
