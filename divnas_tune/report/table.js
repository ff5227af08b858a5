// Sorts, filters and paginates the trial table. Only one page of rows is in the DOM, so a large table stays fast.
const table = document.querySelector("#trials table");
const [filterInput, previousButton, nextButton, pageStatus] = document.querySelector("#trials .controls").children;
const headers = [...table.tHead.rows[0].cells];
const pageSize = Number(table.dataset.pageSize);
const rows = [...table.tBodies[0].rows].map((element) => ({ element }));
let matchingRows = rows;
let pageStart = 0;

function showPage(startIndex) {
  pageStart = startIndex;
  const elements = matchingRows.slice(pageStart, pageStart + pageSize).map((row) => row.element);
  elements.forEach((element) => (element.hidden = false));
  table.tBodies[0].replaceChildren(...elements);
  pageStatus.value = elements.length
    ? `${pageStart + 1} to ${pageStart + elements.length} of ${matchingRows.length}`
    : "No trials";
  previousButton.disabled = pageStart === 0;
  nextButton.disabled = pageStart + pageSize >= matchingRows.length;
}

function getSearchText(row) {
  row.searchText ??= [...row.element.cells].map((cell) => cell.textContent).join("\t").toLowerCase();
  return row.searchText;
}

function applyFilter() {
  const query = filterInput.value.trim().toLowerCase();
  matchingRows = query ? rows.filter((row) => getSearchText(row).includes(query)) : rows;
  showPage(0);
}

function getSortKey(cell, isTextColumn) {
  const value = cell.dataset.value ?? cell.textContent;
  if (value === "") return null;
  return isTextColumn ? value : Number(value);
}

// Empty cells, whose key is null, sort last in either direction.
function compareKeys(a, b, direction) {
  if (a === b) return 0;
  if (a === null) return 1;
  if (b === null) return -1;
  return a > b ? direction : -direction;
}

function sortByColumn(header, columnIndex) {
  const direction = header.getAttribute("aria-sort") === "descending" ? 1 : -1;
  headers.forEach((otherHeader) => otherHeader.removeAttribute("aria-sort"));
  header.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
  for (const row of rows) {
    row.sortKey = getSortKey(row.element.cells[columnIndex], header.classList.contains("text"));
  }
  rows.sort((a, b) => compareKeys(a.sortKey, b.sortKey, direction));
  applyFilter();
}

headers.forEach((header, columnIndex) => header.addEventListener("click", () => sortByColumn(header, columnIndex)));
filterInput.addEventListener("input", applyFilter);
previousButton.addEventListener("click", () => showPage(pageStart - pageSize));
nextButton.addEventListener("click", () => showPage(pageStart + pageSize));
showPage(0);
