"""A coding agent's session: a long prompt, tool rounds, a side request, a restart, a new task.

The calls and their results are scripted, so that every server gets the same prompts whatever the
model replies. Each round has a new prompt, so its first prefill is cold on every server.
"""

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from random import Random

from stoker.bench.benchmark import Benchmark, Samples, Workload
from stoker.bench.prompts import Message, assistant, shop_notes, shop_system, user
from stoker.bench.report import Api, Sample, TimedRequest
from stoker.bench.servers import SAMPLING, LiveServer, ManagedPeer
from stoker.client.model import ModelClient
from stoker.engine.protocol import Json
from stoker.notes import Note

_TOOL_ROUNDS = 3
_REPLY_TOKENS = 16
# These are shares of the first prompt.
_TOOL_SHARE, _RESULT_SHARE, _SIDE_SHARE = 1 / 6, 1 / 60, 1 / 12
_MOST_OF_CONTEXT = 3 / 4
# Roughly a tool's schema, and what a template and a task add to the system prompt.
_TOKENS_PER_TOOL, _OTHER_TOKENS = 80, 150
# After a whole call, the engine's grammar allows only the end of the reply.
_SAMPLING = {**SAMPLING, "ignore_eos": False}


@dataclass(frozen=True)
class _Script:
    system: Message
    tools: Sequence[Json]
    """Empty if the chat template takes none. They are then text, as are calls and results."""
    results: Sequence[str]
    side_request: Sequence[Message]


async def sample(bench: Benchmark, workload: Workload) -> Samples:
    """Returns one of the two figures, which come from the same sessions."""
    taken = await bench.once(_measure)
    return {label: [each[workload.name] for each in rounds] for label, rounds in taken.items()}


async def _measure(bench: Benchmark) -> dict[str, list[dict[str, Sample]]]:
    async def run(peer: ManagedPeer, script: _Script) -> dict[str, Sample]:
        messages = [script.system, user("Which deliveries are late?")]
        resumed = []
        async with bench.serving(peer) as server:
            began = server.started
            await _ask(server, messages, script.tools)
            for number in range(_TOOL_ROUNDS):
                if number == _TOOL_ROUNDS - 1:
                    await _ask(server, script.side_request)
                messages += _tool_round(peer.api, script, number)
                resumed.append(await _ask(server, messages, script.tools))
        messages = [script.system, user("What should we order next?")]
        async with bench.serving(peer) as server:
            # A call's tokens are not streamed as text, so only a reply of one token can be timed.
            fresh = await _ask(server, messages, script.tools, reply_tokens=1)
            seconds = time.perf_counter() - began
        after_restart = fresh.since(server.started)
        return {
            "agent-total": Sample(seconds, [each.since(began) for each in (*resumed, fresh)]),
            "agent-restart": Sample(after_restart.first_token, [after_restart]),
        }

    rounds = bench.group("agent")[0].rounds
    return await bench.interleave("agent", bench.managed, run, await _scripts(bench), rounds)


async def _scripts(bench: Benchmark) -> Iterator[_Script]:
    peer, random = bench.managed[0], bench.random
    async with bench.serving(peer) as server, server.naming_errors():
        model = ModelClient(server.client, peer.model)
        takes_tools = "tools" in (await model.describe()).capabilities
        tokens = _first_prompt_tokens(bench, await model.context())
        tool_count = max(round(tokens * _TOOL_SHARE / _TOKENS_PER_TOOL), 1)
        lengths = [tokens - tool_count * _TOKENS_PER_TOOL - _OTHER_TOKENS, tokens * _SIDE_SHARE]
        lengths += [tokens * _RESULT_SHARE] * _TOOL_ROUNDS
        notes, to_name, *results = [
            await shop_notes(random, round(length), server.count_tokens) for length in lengths
        ]

    def script() -> _Script:
        tools = [_tool(random) for _ in range(tool_count)]
        as_text = "" if takes_tools else f"\nYour tools: {json.dumps(tools)}"
        system = shop_system(random, notes + as_text)
        side_request = [shop_system(random), user(f"{to_name}\n\nGive these notes a title.")]
        return _Script(system, tools if takes_tools else (), results, side_request)

    return (script() for _ in count())


def _first_prompt_tokens(bench: Benchmark, context: int) -> int:
    asked, most = bench.sizes.agent_tokens, int(context * _MOST_OF_CONTEXT)
    if asked > most:
        text = f"The agent's prompt was cut to {most:,} tokens, since the context is {context:,}."
        bench.notes.append(Note("agent-shortened", text, "warning"))
    return min(asked, most)


def _tool(random: Random) -> Json:
    """Returns a tool with a new name, since many templates put tools before the system prompt."""
    page = {"type": "integer", "description": "The page to read, counted from the newest."}
    function = {
        "name": f"read_ledger_{random.randrange(10**5, 10**6)}",
        "description": "Reads one page of a ledger of the shop's deliveries.",
        "parameters": {"type": "object", "properties": {"page": page}, "required": ["page"]},
    }
    return {"type": "function", "function": function}


def _tool_round(api: Api, script: _Script, number: int) -> list[Message]:
    arguments, result = {"page": number}, script.results[number]
    if not script.tools:
        return [assistant(json.dumps(arguments)), user(result)]
    function = {
        "name": script.tools[0]["function"]["name"],
        "arguments": arguments if api == "ollama" else json.dumps(arguments),
    }
    # Mistral's templates insist on an id of nine characters.
    call = {"id": f"call{number:05}", "type": "function", "function": function}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": result},
    ]


async def _ask(
    server: LiveServer,
    messages: Sequence[Message],
    tools: Sequence[Json] = (),
    reply_tokens: int = _REPLY_TOKENS,
) -> TimedRequest:
    timed, _ = await server.chat(messages, reply_tokens, _SAMPLING, tools)
    return timed
