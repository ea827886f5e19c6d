// Ollama's JavaScript library against a server. Run by test_clients.py.
import assert from "node:assert/strict";
import { Ollama } from "ollama";

const { host, tool, callSchema, picture } = JSON.parse(process.argv[2]);
const ollama = new Ollama({ host });
const options = { temperature: 0, num_predict: 8 };
const prompt = "What is the capital of France?";
const messages = [{ role: "user", content: prompt }];

const whole = await ollama.chat({ model: "chat", messages, options });
assert.match(whole.message.content, /Paris/);

const parts = [];
for await (const part of await ollama.generate({ model: "chat", prompt, options, stream: true })) {
  parts.push(part);
}
assert.equal(parts.map((part) => part.response).join(""), whole.message.content);
assert.ok(parts.at(-1).done && parts.at(-1).context.length > 8);

const called = await ollama.chat({
  model: "tooled",
  messages,
  tools: [tool],
  format: callSchema,
  options: { temperature: 0, num_predict: 60 },
});
assert.deepEqual(called.message.tool_calls[0].function.arguments, { city: "Paris" });

const thought = await ollama.chat({ model: "thinker", messages, options, think: true });
assert.ok(thought.message.thinking);

if (picture) {
  const content = "What colour is this image? Answer in one word.";
  const shown = [{ role: "user", content, images: [Buffer.from(picture, "base64")] }];
  const seen = await ollama.chat({ model: "vision", messages: shown, options });
  assert.match(seen.message.content, /red/i);
}

const { embeddings } = await ollama.embed({ model: "embed", input: ["A cat.", "A dog."] });
assert.deepEqual(embeddings.map((vector) => vector.length), [384, 384]);

await assert.rejects(async () => {
  const long = { model: "chat", prompt: "Tell a long story.", options: { num_predict: 500 } };
  for await (const _ of await ollama.generate({ ...long, stream: true })) ollama.abort();
}, { name: "AbortError" });
await assert.rejects(ollama.chat({ model: "absent", messages }), { status_code: 404 });

await ollama.create({ model: "from-js", from: "plain", system: "Be brief." });
assert.equal((await ollama.show({ model: "from-js" })).system, "Be brief.");
assert.ok((await ollama.list()).models.some((model) => model.name === "from-js:latest"));
assert.equal((await ollama.delete({ model: "from-js" })).status, "success");
assert.ok((await ollama.ps()).models.length > 0);
assert.match((await ollama.version()).version, /^\d+\.\d+\.\d+$/);
console.log("done");
