// A long list of links is one stop for the Tab key, and the arrow keys move within it.

/**
 * @param {HTMLElement} list Its children are the rows: links, or elements with links in them.
 * @returns {() => void} Makes the current row the stop, or else the first. Call it after a change.
 */
export function oneTabStop(list) {
  /** @param {Element} row */
  const linksIn = (row) =>
    row instanceof HTMLAnchorElement ? [row] : [...row.querySelectorAll("a")];
  const rows = () => [...list.children].filter((row) => linksIn(row).length);

  function moveStop() {
    const all = rows();
    const stop =
      all.find((row) => row.contains(document.activeElement)) ??
      all.find((row) => row.matches("[aria-current=true]")) ??
      all[0];
    for (const row of all) for (const each of linksIn(row)) each.tabIndex = row === stop ? 0 : -1;
  }

  list.addEventListener("focusin", moveStop);
  list.addEventListener("keydown", (event) => {
    const all = rows();
    const at = all.findIndex((row) => row.contains(document.activeElement));
    const to = { ArrowUp: at - 1, ArrowDown: at + 1, Home: 0, End: all.length - 1 }[event.key];
    if (at < 0 || to === undefined || !all[to]) return;
    event.preventDefault();
    const place = linksIn(all[at]).findIndex((each) => each.matches(":focus"));
    (linksIn(all[to])[place] ?? linksIn(all[to])[0]).focus();
  });
  return moveStop;
}
