// Paper does not scroll, so what is too wide is shrunk a little, and then wrapped or split.
const SMALLEST = 0.8;
const width = (element) => element.getBoundingClientRect().width;

// Each measures a block, and returns the change that makes it fit. The book is then laid out once, not once a block.
const FITTERS = {
  pre(listing) {
    const scale = listing.clientWidth / listing.scrollWidth;
    if (scale < 1) return () => Object.assign(listing.style, { whiteSpace: "pre-wrap", zoom: Math.max(0.98 * scale, SMALLEST) });
  },
  "div.math mjx-container > svg"(formula) {
    const scale = width(formula.closest("div")) / width(formula);
    if (scale < 1) return () => (formula.style.zoom = Math.max(0.99 * scale, SMALLEST ** 2));
  },
  table(table) {
    const room = 0.99 * width(table.parentElement);
    if (width(table) <= width(table.parentElement)) return;
    const [names, ...others] = [...table.rows[0].cells].map(width);
    const parts = [{ columns: [0], needed: names }];
    others.forEach((needed, index) => {
      const last = parts.at(-1);
      if (last.columns.length > 1 && last.needed + needed > room / SMALLEST) parts.push({ columns: [0], needed: names });
      parts.at(-1).columns.push(index + 1);
      parts.at(-1).needed += needed;
    });
    const zoom = Math.max(room / Math.max(...parts.map((part) => part.needed)), 0.98 * SMALLEST);
    return () => table.replaceWith(...parts.map((part) => withColumns(table, part.columns, Math.min(zoom, 1))));
  },
};

function withColumns(table, columns, zoom) {
  const part = table.cloneNode(true);
  for (const row of part.rows) row.replaceChildren(...[...row.cells].filter((_, index) => columns.includes(index)));
  part.style.zoom = zoom;
  return part;
}

// Returns what still could not be read.
async function prepare() {
  await MathJax.startup.promise;
  await document.fonts.ready;
  const all = (selector) => [...document.querySelectorAll(selector)];
  const changes = Object.entries(FITTERS).flatMap(([selector, fit]) => all(selector).map(fit));
  changes.forEach((change) => change?.());

  const edge = document.body.getBoundingClientRect().right + 1;
  const wide = all("table, pre, mjx-container > svg").filter((block) => block.getBoundingClientRect().right > edge);
  const short = all("table, pre, blockquote, .fold").filter((block) => block.getBoundingClientRect().height < 260);
  short.forEach((block) => (block.dataset.short = ""));

  const fault = (element, cause) => `${element.closest("article").querySelector("h1").textContent}: ${cause}`;
  const opening = (block) => block.textContent.trim().replace(/\s+/g, " ").slice(0, 60) || "a formula";
  return [
    ...wide.map((block) => fault(block, `too wide for the page: ${opening(block)}`)),
    ...all("img").filter((image) => !image.naturalWidth).map((image) => fault(image, `no picture for "${image.alt}"`)),
    ...all("[data-mjx-error]").map((error) => fault(error, error.dataset.mjxError)),
  ];
}

function numberContents(numbers) {
  for (const link of document.querySelectorAll("nav a")) link.lastChild.textContent = numbers[link.hash.slice(1)];
}
