// Gradio 6.34 removes its loading screen without ending that screen's timer, which then asks for every frame for as
// long as the page is open. That takes a fifth of a core, and the model may need it.

const STEADY_FRAMES = 45;
const GIVE_UP = 900;

/** Frame requests are numbered in order, so a loop shows as exactly one other request between each two of ours. */
export function endOrphanedTimer() {
  let [steady, frames] = [0, 0];
  let last = requestAnimationFrame(function look() {
    const id = requestAnimationFrame(look);
    steady = id - last === 2 ? steady + 1 : 0;
    last = id;
    if (steady === STEADY_FRAMES) cancelAnimationFrame(id - 1);
    if (steady === STEADY_FRAMES || ++frames === GIVE_UP) cancelAnimationFrame(id);
  });
}
