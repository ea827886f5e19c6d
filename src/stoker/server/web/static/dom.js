// Every node of the page is made here. Strings become text nodes, so none is ever read as HTML.

const SVG = "http://www.w3.org/2000/svg";
const MATHML = "http://www.w3.org/1998/Math/MathML";

/** `h("a.quiet", { href, onclick }, "text", node, list)`. False, null and "" leave no trace. */
export function h(selector, ...rest) {
  return build((tag) => document.createElement(tag), selector, rest);
}

export function svg(selector, ...rest) {
  return build((tag) => document.createElementNS(SVG, tag), selector, rest);
}

export function mathml(selector, ...rest) {
  return build((tag) => document.createElementNS(MATHML, tag), selector, rest);
}

export function fill(node, ...children) {
  node.replaceChildren(...present(children));
  return node;
}

/** As `fill`, but a child that is unchanged stays, and keeps its selection and focus. */
export function patch(node, ...children) {
  const wanted = present(children);
  wanted.forEach((child, index) => {
    const old = node.childNodes[index];
    if (!old) node.append(child);
    else if (old !== child && !(child instanceof Node && old.isEqualNode(child))) old.replaceWith(child);
  });
  while (node.childNodes.length > wanted.length) node.lastChild.remove();
}

/** Calls `receive` with the files that are dropped on `node`. */
export function acceptDrops(node, receive) {
  node.addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    node.classList.add("dropping");
  });
  node.addEventListener("dragleave", () => node.classList.remove("dropping"));
  node.addEventListener("drop", (event) => {
    node.classList.remove("dropping");
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    receive([...event.dataTransfer.files]);
  });
}

export function chooseFiles(attributes, receive) {
  const onchange = ({ target }) => receive([...target.files]);
  h("input", { type: "file", onchange, ...attributes }).click();
}

function build(create, selector, rest) {
  const [tag, ...classes] = selector.split(".");
  const node = create(tag);
  if (classes.length) node.classList.add(...classes);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value === false || value == null) continue;
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(node.style, value);
    else node.setAttribute(name, value === true ? "" : value);
  }
  for (const child of present(rest)) node.append(child);
  return node;
}

function present(children) {
  return children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");
}
