"""Real: a model thinks, calls a tool and keeps to a schema through each API, and runs an agent.

    python -m benchmarks.cpu.thinking thought call schema
    python -m benchmarks.cpu.thinking agent   # after `make test-clients`, which installs it

It prints each answer, and fails if one is wrong. Words after `--` are the server's flags.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

import anthropic

from benchmarks.rigs.common import THINKER
from benchmarks.rigs.servers import Server

NAME, SYSTEM, MOST = "thinker", "Be brief.", 400
SUM, WEATHER = "What is 17 + 25?", "What is the weather in Oslo?"
PERSON = "Ada is 4 years older than Bob, who is 32. Who is older, and what age?"
RESULT = "-7 degrees, snow"
TOOL = {"name": "weather", "description": "Says what the weather is in a city."}
Json = dict[str, Any]


def object_of(**types: str) -> Json:
    properties = {name: {"type": kind} for name, kind in types.items()}
    rest = {"required": [*types], "additionalProperties": False}
    return {"type": "object", "properties": properties} | rest


CITY, SCHEMA = object_of(city="string"), object_of(name="string", age="integer")


class Reply(NamedTuple):
    thought: str
    text: str
    calls: list[Json]  # the arguments of each
    with_result: list[Any]  # the conversation, with RESULT for each call


def chat(server: Server, turns: list[Any], *, tool: bool = False, schema: bool = False) -> Reply:
    options: Json = {}
    if tool:
        options["tools"] = [{"type": "function", "function": TOOL | {"parameters": CITY}}]
    if schema:
        named = {"name": "person", "schema": SCHEMA}
        options["response_format"] = {"type": "json_schema", "json_schema": named}
    message = server.client.chat.completions.create(
        model=NAME, messages=[{"role": "system", "content": SYSTEM}, *turns], max_tokens=MOST,
        temperature=0, **options,
    ).choices[0].message  # fmt: skip
    calls = message.tool_calls or []
    results = [{"role": "tool", "tool_call_id": each.id, "content": RESULT} for each in calls]
    arguments = [json.loads(each.function.arguments) for each in calls]
    thought = getattr(message, "reasoning", None) or ""
    return Reply(thought, message.content or "", arguments, [*turns, message, *results])


def responses(
    server: Server, turns: list[Any], *, tool: bool = False, schema: bool = False
) -> Reply:
    options: Json = {}
    if tool:
        options["tools"] = [TOOL | {"type": "function", "parameters": CITY, "strict": True}]
    if schema:
        options["text"] = {"format": {"type": "json_schema", "name": "person", "schema": SCHEMA}}
    with server.client.responses.stream(
        model=NAME, instructions=SYSTEM, input=turns, max_output_tokens=MOST, temperature=0,
        **options,
    ) as stream:  # fmt: skip
        *_, last = stream
    items = last.response.output
    calls = [each for each in items if each.type == "function_call"]
    results = [
        {"type": "function_call_output", "call_id": each.call_id, "output": RESULT}
        for each in calls
    ]
    thought = "".join(each.content[0].text for each in items if each.type == "reasoning")
    arguments = [json.loads(each.arguments) for each in calls]
    return Reply(thought, last.response.output_text, arguments, [*turns, *items, *results])


def messages(
    server: Server, turns: list[Any], *, tool: bool = False, schema: bool = False
) -> Reply:
    options: Json = {}
    if tool:
        options["tools"] = [TOOL | {"input_schema": CITY}]
    if schema:
        options["output_config"] = {"format": {"type": "json_schema", "schema": SCHEMA}}
    client = anthropic.Anthropic(base_url=server.url, api_key="unused")
    with client, client.messages.stream(
        model=NAME, system=SYSTEM, messages=turns, max_tokens=MOST, thinking={"type": "adaptive"},
        extra_body={"temperature": 0}, **options,
    ) as stream:  # fmt: skip
        blocks = stream.get_final_message().content
    calls = [each for each in blocks if each.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": each.id, "content": RESULT} for each in calls]
    later = [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
    thought = "".join(each.thinking for each in blocks if each.type == "thinking")
    text = "".join(each.text for each in blocks if each.type == "text")
    return Reply(thought, text, [each.input for each in calls], turns + later)


def passes(server: Server, api: Any, check: str) -> bool:
    def ask(turns: str | list[Any], **options: bool) -> Reply:
        turns = [{"role": "user", "content": turns}] if isinstance(turns, str) else turns
        reply = api(server, turns, **options)
        print(f"{api.__name__}, {check}: {reply[:3]}", flush=True)
        return reply

    if check == "thought":
        reply = ask(SUM)
        return bool(reply.thought) and "42" in reply.text and "think>" not in reply.text
    if check == "schema":
        return json.loads(ask(PERSON, schema=True).text or "0") == {"name": "Ada", "age": 36}
    reply = ask(WEATHER, tool=True)
    return reply.calls == [{"city": "Oslo"}] and "-7" in ask(reply.with_result, tool=True).text


def agent_passes(server: Server, python: Path) -> bool:
    program = Path(__file__).with_name("thinking_agent.py")
    own = {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": "unused"}
    return subprocess.run([python, program, NAME], env=os.environ | own).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checks", nargs="+", choices=["thought", "call", "schema", "agent"])
    apis = {each.__name__: each for each in (chat, responses, messages)}
    parser.add_argument("--apis", nargs="+", choices=apis, default=[*apis])
    parser.add_argument("--model", default=THINKER)
    parser.add_argument("--python", type=Path, default=Path(".clients/python/bin/python"))
    end = [*sys.argv, "--"].index("--")
    args, flags = parser.parse_args(sys.argv[1:end]), sys.argv[end + 1 :]

    passed = {}
    # The server ends first, so that an interrupt need not wait for the answers.
    flags += ["--served-model-name", NAME]
    with ThreadPoolExecutor(10) as pool, Server(args.model, *flags) as server:
        server.ready()
        for check in args.checks:
            if check == "agent":
                passed[check] = pool.submit(agent_passes, server, args.python)
                continue
            for api in map(apis.get, args.apis):
                passed[f"{api.__name__}, {check}"] = pool.submit(passes, server, api, check)
        try:
            wait(passed.values())
        finally:
            print(server.log, file=sys.stderr)
    for name, result in passed.items():
        print(f"{name}: {'passed' if result.result() else 'FAILED'}")
    sys.exit(not all(result.result() for result in passed.values()))


if __name__ == "__main__":
    main()
