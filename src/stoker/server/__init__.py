"""The HTTP server: its configuration, keys and limits, and the dialects that it speaks.

`serve` starts it from a `config`, with a `catalog` of models. `app` admits each request (`access`,
`keys`, `bodies`) and hands it to the handler that `routes` names. The handlers are in `openai`,
`anthropic` and `ollama`, and for llama-server's own routes in `native`, `vectors` and `state`;
`web` is the page. They reach the rest of stoker through `services`, and answer through `replies`
and `errors`.
"""
