// Keeps charts and tables in step with their width and with the state.

/** @type {WeakMap<Element, () => void>} */
const refreshers = new WeakMap();

/** @param {Element} element @param {() => void} refresh It does nothing if nothing has changed. */
export function keepFresh(element, refresh) {
  element.classList.add("fresh");
  refreshers.set(element, refresh);
  // Drawing changes the height, which must not happen inside the observer's callback.
  new ResizeObserver(() => requestAnimationFrame(refresh)).observe(element);
}

/** Gives everything its final height at once, so that a scroll position can be set. */
export function refreshAll() {
  for (const element of document.querySelectorAll(".fresh")) refreshers.get(element)?.();
}
