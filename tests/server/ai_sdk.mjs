// Two turns with a tool through the AI SDK's default provider, which refers to stored items.
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, jsonSchema, stepCountIs, streamText, tool } from "ai";

const [baseURL, schema] = process.argv.slice(2);
const sent = [];
const asked = [];
const recording = (url, request) => {
  sent.push(...JSON.parse(request.body).input.map((item) => item.type ?? item.role));
  return fetch(url, request);
};
const common = {
  model: createOpenAI({ baseURL, apiKey: "none", fetch: recording })("granite"),
  tools: {
    get_weather: tool({
      description: "Get the weather in a city.",
      inputSchema: jsonSchema(JSON.parse(schema)),
      execute: ({ city }) => (asked.push(city), city === "Oslo" ? "17 degrees" : "29 degrees"),
    }),
  },
  stopWhen: stepCountIs(3),
  maxOutputTokens: 40,
  maxRetries: 0,
};

const messages = [{ role: "user", content: "What is the weather in Oslo?" }];
const first = await generateText({ ...common, messages });
messages.push(...first.responseMessages, { role: "user", content: "What is the weather in Rome?" });
const second = streamText({ ...common, messages });
console.log(JSON.stringify({ texts: [first.text, await second.text], asked, sent }));
