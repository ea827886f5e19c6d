import { onRemembered, recall, remember } from "./preferences.js";
import { iconButton } from "./widgets.js";

const system = matchMedia("(prefers-color-scheme: dark)");

/** Switching back to the system's theme follows the system again. */
export function themeButton() {
  apply();
  onRemembered("theme", apply);
  return iconButton("theme", "Switch between light and dark", () => {
    remember("theme", isOverridden() ? "" : system.matches ? "light" : "dark");
  });
}

function isOverridden() {
  return recall("theme") === (system.matches ? "light" : "dark");
}

function apply() {
  document.documentElement.style.colorScheme = recall("theme") ?? "";
}
