"""Turns a request into a prompt that fits, runs it on an engine, and yields the reply as events.

Nothing here reads an HTTP request or writes a response. A dialect in `server/` parses a body into a
`ChatRequest` (`request`) and a `Call` (`call`: who asks, and for which model), and writes its reply
from the events (`events`) that `chat.generate_chat` yields. That function takes these steps:

1. `messages` repairs the chat, `tools` resolves the tool choice, and `schemas`, `media` and
   `limits` validate what an engine must not see unchecked.
2. `admission` takes the one lease, and makes the prompt fit: it grows the context, has
   `truncation` drop or shorten messages, or refuses.
3. `rendering` makes the engine's request. A Jinja template is the engine's to render, once `jinja`
   has fitted the messages to it. A Go template is rendered here, and `native_chat` parses the
   reply. Either way `escaping` keeps control tokens in messages as text.
4. `generation` streams the engine's chunks. Where slots share a KV cache it may be preempted,
   and `continuation` makes the resumed reply read as one.

The reply comes back the same way: a `Chunk` of the engine becomes events in `events.ChatChunks` or
`native_chat`, and `server.replies.respond` hands each to the dialect's writer.

`completion` (a prompt without a template) shares steps 2 and 4. `embedding` and `ranking` take
batches. `sampling` holds a model's defaults and the bounds on them, and `errors` the refusals.
"""
