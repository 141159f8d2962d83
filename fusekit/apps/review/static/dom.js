export const getElement = (id) => document.getElementById(id);
export const formatNumber = (count) => count.toLocaleString("en");
export const formatPercent = (fraction) => `${Math.round(100 * fraction)}%`;
export const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
export const capitalizeText = (text) => text[0].toUpperCase() + text.slice(1);

// String children become text nodes, so a file name or class name is never parsed as HTML.
export function createElement(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== null && value !== undefined) element.setAttribute(name, value);
  }
  element.append(...children.filter((child) => child || child === 0));
  return element;
}

export function createButton(text, command, { key, value, primary } = {}) {
  const attributes = { "data-command": command, "data-value": value, class: primary ? "primary" : null };
  return createElement("button", attributes, createElement("span", {}, text), key && createElement("kbd", {}, key));
}

// Replace only the children that differ. Replacing all of them would drop the focus and pending clicks on every poll.
export function patchChildren(parent, children) {
  children = children.filter(Boolean);
  children.forEach((child, index) => {
    const existing = parent.children[index];
    if (!existing) parent.append(child);
    else if (!existing.isEqualNode(child)) existing.replaceWith(child);
  });
  while (parent.children.length > children.length) parent.lastElementChild.remove();
}
