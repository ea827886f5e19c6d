// The frame around the views, and which of them the address shows.

import { activityView } from "./activity.js";
import { forgetKeyButton } from "./api.js";
import { chatView } from "./chat/view.js";
import { doctorView } from "./doctor.js";
import { fill, h, patch } from "./dom.js";
import { count } from "./format.js";
import { modelsView } from "./models.js";
import { onRemembered, recall, remember } from "./preferences.js";
import { labelOf, onChange, server, watchClosely } from "./server.js";
import { icon, iconButton, logo, notice } from "./widgets.js";

const prefersDark = matchMedia("(prefers-color-scheme: dark)");

// A view is `{ node, isLive, isOffered(), shown(argument) }`. Hidden ones stay, so replies and pulls go on.
const views = Object.entries({
  chat: { title: "Chat", ...chatView() },
  models: { title: "Models", ...modelsView() },
  activity: { title: "Activity", ...activityView() },
  doctor: { title: "Doctor", ...doctorView() },
}).map(([name, view]) => ({
  ...view,
  name,
  link: h("a", { href: `#${name}` }, icon(name), view.title),
}));
const status = h("a.status", { href: "#models" });
const banner = h("div.banner");

function route() {
  const [name, argument] = location.hash.slice(1).split("/");
  const current = views.find((view) => view.name === name) ?? views[0];
  for (const view of views) {
    view.node.hidden = view !== current;
    view.link.ariaCurrent = view === current ? "page" : null;
  }
  document.title = `${current.title} · stoker`;
  current.shown?.(argument);
  watchClosely(Boolean(current.isLive));
}

function summary() {
  const { phase, loaded } = server;
  if (phase === "away") return ["away", "Not connected"];
  const loading = loaded.find((model) => model.state === "loading");
  if (loading) return ["loading", `Loading ${labelOf(loading.name)}`];
  if (!loaded.length) return ["idle", "No model loaded"];
  return ["loaded", `${loaded.length > 1 ? count(loaded.length, "model") : labelOf(loaded[0].name)} loaded`];
}

/** Switching back to the system's theme follows the system again. */
function themeButton() {
  applyTheme();
  onRemembered("theme", applyTheme);
  return iconButton("theme", "Switch between light and dark", () => {
    remember("theme", isOverridden() ? "" : prefersDark.matches ? "light" : "dark");
  });
}

function isOverridden() {
  return recall("theme") === (prefersDark.matches ? "light" : "dark");
}

function applyTheme() {
  document.documentElement.style.colorScheme = recall("theme") ?? "";
}

onChange(() => {
  const [state, text] = summary();
  patch(status, h(`i.dot.${state}`), h("span", text));
  patch(banner, server.problem && notice("fault", server.problem));
  for (const { link, isOffered } of views) link.hidden = isOffered?.() === false;
});

fill(
  document.body,
  h(
    "header.top",
    h("span.brand", logo(), "stoker"),
    h("nav", { "aria-label": "Views" }, views.map((view) => view.link)),
    status,
    forgetKeyButton(),
    themeButton(),
  ),
  banner,
  h("main", views.map((view) => view.node)),
);
addEventListener("hashchange", route);
route();
