// The user's files, with what is known of each line in the margin.

import { codeOf, staleWarning } from "./code.js";
import { fill, html, remark } from "./dom.js";
import { counted, number, percent, sum } from "./format.js";
import { byImportance, grouped } from "./load.js";
import { oneTabStop } from "./rows.js";
import { lineKey, link, picked } from "./state.js";

const [CONTEXT_LINES, FEWEST_FOLDED] = [4, 12];

/** @param {Report} report @param {Run} run @returns {View} */
export function sourceView(report, run) {
  const margins = grouped(run.margins, ({ line }) => line);
  const order = [
    ...byImportance(run).flatMap((site) => site.lines),
    ...margins.keys(),
    ...run.lines.keys(),
  ];
  const linesByFile = grouped([...new Set(order)], (line) => run.lines[line][0]);
  const [files, listing, warning] = [
    html("div", { class: "choices files" }),
    html("div", { class: "listing" }),
    html("div"),
  ];
  const hasShares = run.sites.some(({ share }) => share);
  const hasTimes = run.margins.some(({ time }) => time !== null);
  const moveStop = oneTabStop(listing);
  let shownFile = -1;

  /**
   * A line that the selection runs through keeps it. One of the other side selects its finding.
   * @param {number} line
   */
  function selecting(line) {
    const { site, stack, subject } = picked(run);
    const isOwn = stack.includes(line) || site?.lines.includes(line);
    const blaming = run.findings.filter(({ other }) => other?.lines.includes(line));
    const finding = blaming.find((each) => each.site === site?.name) ?? blaming[0];
    const kept = isOwn ? subject : finding && { site: finding.site };
    return { ...kept, line: lineKey(run, line) };
  }

  /** @param {SourceText} file @param {number} at @param {number | undefined} line */
  function row(file, at, line) {
    const sites = (line !== undefined && run.sitesByLine.get(line)) || [];
    const own = (line !== undefined && margins.get(line)) || [];
    const share = sum(sites.map((site) => Number(site.share)));
    const times = own.flatMap(({ time }) => time ?? []);
    const causes = run.findings.filter(
      (finding) =>
        sites.some(({ name }) => name === finding.site) ||
        (line !== undefined && finding.other?.lines[0] === line),
    );
    const notes = new Set([
      ...causes.map(({ cause }) => cause),
      ...own.flatMap(({ note }) => note ?? []),
    ]);
    const heat = html("span", { class: "margin" }, sites.length > 0 && percent(share));
    if (share > 0)
      heat.style.background = `color-mix(in srgb, var(--heat) ${Math.min(share, 1) ** 0.5 * 100}%, transparent)`;
    const cells = [
      hasShares && heat,
      hasTimes && html("span", { class: "margin" }, times.length > 0 && number(sum(times), 2)),
      html("span", { class: "gutter" }, String(at)),
      html(
        "span",
        { class: "text" },
        codeOf(file, at),
        [...notes].map((note) => html("span", { class: "note" }, note)),
      ),
    ];
    if (line === undefined) return html("div", { class: "line" }, cells);
    return link(() => selecting(line), { class: "line", "data-line": line }, cells);
  }

  /** @param {number} index */
  function showFile(index) {
    const file = run.files[index];
    const named = new Map((linesByFile.get(index) ?? []).map((line) => [run.lines[line][1], line]));
    const present = (file.text ?? []).flatMap((text, at) => (text === null ? [] : [at + 1]));
    const numbers = [...new Set([...present, ...named.keys()])].sort((a, b) => a - b);
    const head = [hasShares && "share", hasTimes && run.timeUnit].map(
      (title) => title && html("span", { class: "margin" }, title),
    );
    /** @param {number[]} stretch @returns {HTMLElement[]} */
    const rows = (stretch) => stretch.map((at) => row(file, at, named.get(at)));
    const parts = stretches(numbers, named).flatMap(({ numbers: stretch, isFolded }) => {
      return isFolded ? [foldButton(stretch.length, () => rows(stretch))] : rows(stretch);
    });
    fill(
      listing,
      html(
        "div",
        { class: "line head" },
        head,
        html("span", { class: "gutter" }),
        html("span", { class: "text" }, file.path),
      ),
      parts,
    );
    const why = report.hasSource ? "could not be read" : "was left out with --no-source";
    fill(warning, staleWarning(file), !file.text && remark(`The text of this file ${why}.`));
    shownFile = index;
  }

  function update() {
    const { line: selected, stack } = picked(run);
    const line = selected ?? (shownFile < 0 ? order[0] : undefined);
    const isNew = line !== undefined && run.lines[line][0] !== shownFile;
    if (isNew) showFile(run.lines[line][0]);
    const choices = [...linesByFile].map(([index, [first]]) =>
      link(
        selecting(stack.find((own) => run.lines[own][0] === index) ?? first),
        { "aria-current": index === shownFile },
        run.files[index].name,
      ),
    );
    fill(files, choices);
    files
      .querySelector("[aria-current=true]")
      ?.scrollIntoView({ block: "nearest", inline: "center" });
    listing.querySelector("[aria-current]")?.removeAttribute("aria-current");
    const element = listing.querySelector(`[data-line="${line}"]`);
    if (selected !== undefined) element?.setAttribute("aria-current", "true");
    moveStop();
    if (!(element instanceof HTMLElement)) return;
    const offset = element.offsetTop - listing.scrollTop;
    const isInSight = offset > 30 && offset < listing.clientHeight - 40;
    if (isNew || !isInSight) listing.scrollTop = element.offsetTop - listing.clientHeight / 2;
  }

  return {
    element: html(
      "section",
      { class: "card filling" },
      html("div", { class: "toolbar" }, files),
      warning,
      listing,
    ),
    update,
  };
}

/** @param {number} count @param {() => HTMLElement[]} unfolded @returns {HTMLElement} */
function foldButton(count, unfolded) {
  const button = html("button", { type: "button", class: "fold" }, `⋯ ${counted(count, "line")}`);
  button.addEventListener("click", () => button.replaceWith(...unfolded()));
  return button;
}

/** Long stretches without a named line are folded. @param {number[]} numbers @param {Map<number, number>} named */
function stretches(numbers, named) {
  /** @type {{ numbers: number[], isFar: boolean }[]} */
  const found = [];
  for (const at of numbers) {
    const around = Array.from(
      { length: 2 * CONTEXT_LINES + 1 },
      (_, step) => at - CONTEXT_LINES + step,
    );
    const [isFar, last] = [!around.some((other) => named.has(other)), found.at(-1)];
    if (last?.isFar === isFar) last.numbers.push(at);
    else found.push({ numbers: [at], isFar });
  }
  return found.map((each) => ({
    ...each,
    isFolded: each.isFar && each.numbers.length >= FEWEST_FOLDED,
  }));
}
