import { ask, field } from "../dialogs.js";
import { h } from "../dom.js";
import { recall, remember } from "../preferences.js";

// By their names in Ollama's `options`.
const OPTIONS = {
  temperature: { label: "Temperature", min: 0, max: 5, step: "any" },
  num_predict: { label: "Reply limit", min: 1, max: 2 ** 31 - 1 },
  num_ctx: { label: "Context", min: 32, max: 2 ** 31 - 1 },
};

export function chatSettings() {
  return recall("settings") ?? {};
}

export async function editSettings() {
  const old = chatSettings();
  const numbers = Object.entries(OPTIONS).map(([name, { label, ...range }]) =>
    field(label, h("input", { name, type: "number", placeholder: "Auto", value: old[name], ...range })),
  );
  const thinks = h("input", { name: "thinks", type: "checkbox", checked: old.thinks ?? true });
  const answer = await ask({
    title: "Chat settings",
    body: [
      h("p", "What you leave empty is up to the model. The limit and the context are in tokens."),
      field("System message", h("textarea", { name: "system", rows: 4 }, old.system)),
      h("div.fields", numbers),
      h("label.choice", thinks, "Let models that can think do so"),
    ],
    action: "Save",
  });
  if (!answer) return;
  const given = Object.keys(OPTIONS).filter((name) => answer.get(name));
  const options = Object.fromEntries(given.map((name) => [name, Number(answer.get(name))]));
  remember("settings", { system: answer.get("system").trim(), thinks: answer.has("thinks"), ...options });
}
