/** @returns {Promise<Report>} */
export async function loadReport() {
  /** @type {Report<StoredRun>} */
  const stored = JSON.parse(embedded("data"));
  const text = atob(embedded("bulk"));
  const packed = new Uint8Array(text.length);
  // A plain loop, since this is megabytes and the page waits for it.
  for (let at = 0; at < text.length; at++) packed[at] = text.charCodeAt(at);
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  /** @type {Bulk[]} */
  const bulk = await new Response(stream).json();
  const runs = stored.runs.map((run, index) => {
    const ranked = byImportance(run);
    return {
      ...run,
      sites: inExecutionOrder(run.sites),
      pictures: new Map(bulk[index].pictures),
      grid: bulk[index].grid,
      sitesByNode: grouped(ranked, (site) => site.node),
      sitesByLine: grouped(ranked, (site) => site.lines.at(0)),
    };
  });
  return { ...stored, runs };
}

/** A weight stands at the operator that reads it. @param {Site[]} sites */
function inExecutionOrder(sites) {
  const isPlaced = sites.every(({ node }) => node !== undefined);
  return isPlaced ? sites.toSorted((a, b) => Number(a.node) - Number(b.node)) : sites;
}

/** The findings' sites in their order, and then the others by share. @param {StoredRun} run */
export function byImportance(run) {
  const ranks = new Map(run.findings.map((finding, rank) => [finding.site, rank]));
  /** @param {Site} site */
  const rank = (site) => ranks.get(site.name) ?? ranks.size;
  return [...run.sites].sort((a, b) => rank(a) - rank(b) || Number(b.share) - Number(a.share));
}

/**
 * @template Item, Key
 * @param {Item[]} items @param {(item: Item) => Key} keyOf
 */
export function grouped(items, keyOf) {
  /** @type {Map<Key, Item[]>} */
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.get(key)?.push(item)) groups.set(key, [item]);
  }
  return groups;
}

/** @param {string} id */
function embedded(id) {
  return document.getElementById(id)?.textContent ?? "";
}
