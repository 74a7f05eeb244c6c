// Rendering helpers. Names are set only as text, never as HTML.

export const $ = (id) => document.getElementById(id);

export function createElement(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

export function setText(element, text, className) {
  if (element.textContent !== text) element.textContent = text;
  if (className !== undefined) element.className = className;
}

// Each key keeps its element. While the pointer or the keyboard is in the list, no row moves:
// new ones go last, and those that have gone stay, dimmed.
export function updateList(list, items, getKey, createRow, updateRow, mayMove = false) {
  const isPointedAt = matchMedia("(hover: hover)").matches && list.matches(":hover");
  const isFrozen = !mayMove && (isPointedAt || list.querySelector(":focus-visible") !== null);
  const rows = new Map([...list.children].map((row) => [row.dataset.key, row]));
  items.forEach((item, index) => {
    const key = getKey(item), row = rows.get(key) ?? createRow(item);
    rows.delete(key);
    row.dataset.key = key;
    row.classList.remove("gone");
    updateRow(row, item);
    if (!isFrozen && list.children[index] !== row) list.insertBefore(row, list.children[index] ?? null);
    else if (!row.parentNode) list.append(row);
  });
  for (const row of rows.values()) isFrozen ? row.classList.add("gone") : row.remove();
}
