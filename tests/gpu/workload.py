"""The requests that the check sends, and the client that sends them."""

import asyncio
import itertools
import random
import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, replace

import httpio


@dataclass(frozen=True)
class Call:
    prompt: int
    output: int
    stream: bool = True
    at: float = 0.0


# Sized to last two seconds or so at 7 ms a step: long beside a tick of the counter, yet quick to replay 15 ways.
GROUPS = {
    "answers": (Call(60, 40), Call(200, 120), Call(3000, 16), Call(100, 320)),
    "prompts": (Call(3900, 8), Call(2000, 48), Call(3000, 140), Call(30, 200)),
    "unstreamed": (Call(2500, 24, stream=False), Call(80, 280, stream=False), Call(400, 140), Call(40, 60)),
    "staggered": (Call(120, 240), Call(3500, 20, at=0.4), Call(50, 90, at=0.8), Call(800, 160, at=1.2)),
}

# Each kind's weight, and the ranges of its prompt and its answer.
KINDS = {
    "chat": (5, (20, 300), (20, 140)),
    "long prompt": (3, (1000, 3900), (4, 50)),
    "long answer": (2, (30, 600), (200, 500)),
}
# Seconds, and requests a second. The heaviest spell is meant to overflow the batch.
SPELLS = ((12, 1.5), (9, 7.0), (5, 0.0), (10, 0.8), (5, 15.0), (8, 3.0), (9, 1.2))
STREAMED = 0.8


def mixed(seed: int, scale: float) -> list[Call]:
    rng, calls, start = random.Random(seed), [], 0.0
    for seconds, rate in SPELLS:
        at, start = start, start + seconds * scale
        while rate and (at := at + rng.expovariate(rate)) < start:
            _, prompts, outputs = rng.choices(list(KINDS.values()), [kind[0] for kind in KINDS.values()])[0]
            calls.append(Call(rng.randint(*prompts), rng.randint(*outputs), rng.random() < STREAMED, at))
    return calls


def groups(scale: float) -> dict[str, list[Call]]:
    return {
        name: [replace(call, output=max(1, round(call.output * scale)), at=call.at * scale) for call in calls]
        for name, calls in GROUPS.items()
    }


@dataclass(frozen=True)
class Sent:
    call: Call
    number: int
    receipt_id: str | None
    start: float
    end: float


class Client:
    def __init__(self, port: int, model: str) -> None:
        self.port, self.model, self.numbers = port, model, itertools.count()

    async def play(self, calls: Iterable[Call]) -> list[Sent]:
        """Sends each call at its time, counted from the earliest, and waits for every answer."""
        requests = [(call, *self._request(call)) for call in calls]
        zero = time.monotonic() - min((call.at for call, _, _ in requests), default=0)
        async with asyncio.TaskGroup() as tasks:
            sending = [tasks.create_task(self._send(*request, zero)) for request in requests]
        return [task.result() for task in sending]

    def _request(self, call: Call) -> tuple[int, bytes]:
        # Power depends on the data, so a call has the same words each time that it is replayed.
        letters = "".join(random.Random(call.prompt).choices("abcdefghijklmnopqrstuvwxyz", k=3 * call.prompt))
        text = " ".join(letters[at : at + 3] for at in range(0, len(letters), 3))
        number = next(self.numbers)
        body = {
            "model": self.model,
            "messages": [{"role": "user", "content": text}],
            "max_tokens": call.output,
            "stream": call.stream,
            "request_id": str(number),
        }
        return number, httpio.message(f"POST /v1/chat/completions HTTP/1.1\r\nhost: 127.0.0.1:{self.port}", body)

    async def _send(self, call: Call, number: int, request: bytes, zero: float) -> Sent:
        await asyncio.sleep(zero + call.at - time.monotonic())
        start = time.monotonic()
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        with closing(writer):
            writer.write(request)
            (_, status, *_), headers = await httpio.read_head(reader)
            body = await httpio.read_body(reader, headers)
        end = time.monotonic()
        if status != "200" or body.count(b" t") != call.output:
            raise RuntimeError(f"request {number}, {call}, got status {status} and {body[-300:]!r}")
        return Sent(call, number, headers.get("x-submeter-id"), start, end)
