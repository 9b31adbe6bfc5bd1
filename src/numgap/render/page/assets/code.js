// Source lines, with their numbers and light colouring.

import { html, remark } from "./dom.js";

const TOKEN =
  /(?<comment>#.*)|(?<string>"""[\s\S]*?"""|'''[\s\S]*?'''|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')|\b(?<keyword>and|as|class|def|elif|else|for|from|if|import|in|is|lambda|not|or|raise|return|while|with|yield|None|True|False)\b|\w+|[\s\S]/g;

/** @type {Map<SourceText, [string, string][][]>} */
const tokenized = new Map();

/** @param {SourceText} file @param {number} number */
export function codeOf(file, number, indent = 0) {
  const lines = tokenized.get(file) ?? tokensByLine(file);
  tokenized.set(file, lines);
  const parts = (lines[number - 1] ?? []).map(([kind, whole], index) => {
    const text = index ? whole : whole.trimStart();
    return kind ? html("span", { class: kind }, text) : text;
  });
  // Apart, so that a long line wraps at its own depth.
  const spaces = file.text?.[number - 1]?.match(/^\s*/)?.[0].slice(indent);
  return html("code", {}, html("span", { class: "indent" }, spaces), html("span", {}, parts));
}

/** @param {Run} run @param {number} line */
export function textOfLine(run, line) {
  const [file, number] = run.lines[line];
  return run.files[file].text?.[number - 1]?.trim() ?? "";
}

/** A line among its neighbours. @param {Run} run @param {number} line */
export function excerpt(run, line, reach = 3) {
  const [index, own] = run.lines[line];
  const file = run.files[index];
  const around = Array.from({ length: 2 * reach + 1 }, (_, step) => own - reach + step);
  const written = around.filter((number) => file.text?.[number - 1]?.trim());
  const numbers = around.filter((number) => number >= written[0] && number <= Math.max(...written));
  if (!numbers.includes(own)) return [];
  const indents = numbers.map((number) => file.text?.[number - 1]?.search(/\S/) ?? -1);
  const indent = Math.min(...indents.filter((width) => width >= 0), 80);
  const rows = numbers.map((number) =>
    html(
      "div",
      { class: number === own ? "line blamed" : "line" },
      html("span", { class: "gutter" }, String(number)),
      codeOf(file, number, indent),
    ),
  );
  return [html("div", { class: "excerpt" }, rows), staleWarning(file)];
}

/** @param {SourceText} file */
export function staleWarning(file) {
  const text = `${file.name} was changed after its lines were recorded, so they may have moved.`;
  return file.mayDiffer && remark(html("span", { class: "warn" }, text));
}

/** @param {SourceText} file */
function tokensByLine(file) {
  /** @type {[string, string][][]} */
  const lines = [[]];
  for (const match of (file.text ?? []).join("\n").matchAll(TOKEN)) {
    const kind = ["comment", "string", "keyword"].find((name) => match.groups?.[name]) ?? "";
    match[0].split("\n").forEach((text, index) => {
      if (index) lines.push([]);
      const tokens = lines[lines.length - 1];
      const last = tokens.at(-1);
      if (last?.[0] === kind) last[1] += text;
      else tokens.push([kind, text]);
    });
  }
  return lines;
}
