// Everything on the page is built from elements and text nodes. No string is ever read as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, attributes = {}, children = []) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  for (const child of children) made.append(child);
  return made;
}

export const count = (number) => number.toLocaleString("en");

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
