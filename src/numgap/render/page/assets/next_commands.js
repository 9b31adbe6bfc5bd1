import { card, html } from "./dom.js";

/** @param {Run} run */
export function nextCard({ next }) {
  return next.length > 0 && card("Next", next.map(commandLine));
}

/** @param {string} command */
function commandLine(command) {
  // Each word is a box, so that no line ends inside an option.
  const code = html(
    "code",
    {},
    command.split(" ").flatMap((word, at) => [at > 0 && " ", html("span", {}, word)]),
  );
  const onclick = async () => {
    try {
      await navigator.clipboard.writeText(command);
      button.textContent = "Copied";
    } catch {
      getSelection()?.selectAllChildren(code);
    }
  };
  const button = html("button", { type: "button", class: "button", onclick }, "Copy");
  return html("div", { class: "command" }, code, button);
}
