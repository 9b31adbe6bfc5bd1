// Pans and zooms a drawing. It is an ordinary scrolling box, so touch and keys work by themselves.

import { html } from "./dom.js";

/** @param {SVGSVGElement} canvas */
export function viewport(canvas) {
  let [size, factor, dragged] = [{ width: 1, height: 1 }, innerWidth < 600 ? 0.8 : 1, 0];
  const element = html("div", { class: "viewport" }, canvas);

  /** @param {{ width: number, height: number }} drawing */
  function resize(drawing) {
    size = drawing;
    canvas.setAttribute("viewBox", `0 0 ${size.width} ${size.height}`);
    canvas.setAttribute("width", String(size.width * factor));
    canvas.setAttribute("height", String(size.height * factor));
  }

  /** About the middle. @param {number} change */
  function zoom(change) {
    const [before, { clientWidth, clientHeight, scrollLeft, scrollTop }] = [factor, element];
    factor = Math.min(Math.max(factor * change, 0.02), 3);
    resize(size);
    element.scrollLeft = ((scrollLeft + clientWidth / 2) * factor) / before - clientWidth / 2;
    element.scrollTop = ((scrollTop + clientHeight / 2) * factor) / before - clientHeight / 2;
  }

  element.addEventListener("wheel", (event) => {
    if (!event.ctrlKey) return;
    event.preventDefault();
    zoom(event.deltaY < 0 ? 1.1 : 1 / 1.1);
  });
  element.addEventListener("pointerdown", () => {
    dragged = 0;
  });
  element.addEventListener("pointermove", (event) => {
    if (event.pointerType !== "mouse" || event.buttons !== 1) return;
    dragged += Math.abs(event.movementX) + Math.abs(event.movementY);
    element.scrollBy(-event.movementX, -event.movementY);
  });
  // The end of a drag is no click on a box.
  element.addEventListener("click", (event) => dragged > 6 && event.stopPropagation(), true);

  return {
    element,
    resize,
    zoom,
    fit() {
      zoom(
        Math.min(element.clientWidth / size.width, element.clientHeight / size.height, 1) / factor,
      );
    },
    /** Keeps the top of a redrawn part where it was. @param {Element} part @param {DOMRect} before */
    hold(part, before) {
      const now = part.getBoundingClientRect();
      element.scrollBy(now.left - before.left, now.top - before.top);
    },
    /** Centres a part, if forced to or if it is out of sight. @param {Element | undefined} part @param {boolean} isForced */
    reveal(part, isForced) {
      if (!part) return element.scrollTo((element.scrollWidth - element.clientWidth) / 2, 0);
      const [at, port] = [part.getBoundingClientRect(), element.getBoundingClientRect()];
      const isInSight =
        at.top >= port.top &&
        at.bottom <= port.bottom &&
        at.left >= port.left &&
        at.right <= port.right;
      if (isInSight && !isForced) return;
      const down = at.top - port.top - Math.max((port.height - at.height) / 2, 8);
      element.scrollBy(at.left - port.left - (port.width - at.width) / 2, down);
    },
  };
}
