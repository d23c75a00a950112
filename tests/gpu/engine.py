"""Continuous batching, in a process of its own so that nothing else competes for its interpreter."""

import json
import statistics
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

SLOTS = 16
CONTEXT = 4096
STEP_TOKENS = 1024


def _shape(layers: int, hidden: int, intermediate: int, heads: int, vocabulary: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 4,
        "vocab_size": vocabulary,
    }


SHAPES = {
    "8b": _shape(32, 4096, 14336, 32, 128256),
    "1b": _shape(16, 2048, 8192, 32, 128256),
    # At the usual scale of weights, so narrow a model would attend evenly and hide a fault in attention.
    "tiny": _shape(2, 128, 256, 8, 512) | {"initializer_range": 0.1},
}

# Rounding in bfloat16 stays well under this, and unrelated logits are 1.4 apart.
LOGITS_TOLERANCE = 0.25


class Chunk(NamedTuple):
    """The tokens that one request feeds to one step."""

    slot: int
    position: int
    tokens: list[int]


class Step(NamedTuple):
    """A line of the step log. Times are `time.monotonic()`, which all processes share."""

    start: float
    end: float
    gave_token_to: list[str]


@dataclass
class Job:
    name: str
    pending: list[int]
    remaining: int
    position: int = 0


class Scheduler:
    def __init__(self, forward: Callable[[list[Chunk]], list[int]]) -> None:
        self.forward = forward
        self.queue: deque[Job] = deque()
        self.running: dict[int, Job] = {}

    def has_work(self) -> bool:
        return bool(self.queue or self.running)

    def step(self) -> list[tuple[str, int]]:
        """Gives a token to each request that is decoding, and fills the rest of the step with prompts, oldest first."""
        while self.queue and len(self.running) < SLOTS:
            self.running[min(set(range(SLOTS)) - self.running.keys())] = self.queue.popleft()
        chunks, room = [], STEP_TOKENS
        # Prompts finish in order of admission, so this order puts every decode before any prefill.
        for slot, job in self.running.items():
            if room:
                chunks.append(Chunk(slot, job.position, job.pending[:room]))
                room -= len(chunks[-1].tokens)

        emitted = []
        for chunk, token in zip(chunks, self.forward(chunks), strict=True):
            job = self.running[chunk.slot]
            job.position += len(chunk.tokens)
            del job.pending[: len(chunk.tokens)]
            if not job.pending:
                job.pending.append(token)
                job.remaining -= 1
                emitted.append((job.name, token))
                if not job.remaining:
                    del self.running[chunk.slot]
        return emitted


def time_steps(forward: Callable[[list[Chunk]], list[int]]) -> dict[str, float]:
    """Milliseconds for typical steps. Running them also warms the model."""
    steps = {
        "decode_1_at_128": [Chunk(0, 128, [1])],
        "decode_1_at_4000": [Chunk(0, 4000, [1])],
        f"decode_{SLOTS}_at_128": [Chunk(slot, 128, [slot]) for slot in range(SLOTS)],
        f"decode_{SLOTS}_at_4000": [Chunk(slot, 4000, [slot]) for slot in range(SLOTS)],
        f"prefill_{STEP_TOKENS}": [Chunk(0, 0, [token % 512 for token in range(STEP_TOKENS)])],
    }

    def once(chunks: list[Chunk]) -> float:
        start = time.monotonic()
        forward(chunks)
        return time.monotonic() - start

    return {name: 1e3 * statistics.median(once(chunks) for _ in range(9)) for name, chunks in steps.items()}


def run(shape: str, device: str, server: Connection, ready: Connection, log_path: Path) -> None:
    """Describes the model to `ready` once it is warm, then takes jobs from `server` and sends it each step's tokens."""
    from model import Model  # only this process pays for importing PyTorch

    model = Model(shape, device)
    error = model.logits_error()
    if not error < LOGITS_TOLERANCE:
        raise SystemExit(f"the engine's logits differ from those of transformers by {error:.3f}")
    facts = {"batch_limit": SLOTS, "step_tokens": STEP_TOKENS, "logits_error": error, "step_ms": time_steps(model.step)}

    scheduler = Scheduler(model.step)
    with log_path.open("w", buffering=1) as log:
        ready.send(model.describe() | facts)
        while server.poll(None):
            start = time.monotonic()
            while scheduler.has_work() or server.poll():
                while server.poll():
                    try:
                        scheduler.queue.append(server.recv())
                    except EOFError:
                        return
                emitted = scheduler.step()
                end = time.monotonic()
                # Logged first, so whoever has a response can find all of its steps.
                log.write(json.dumps(Step(start, end, [name for name, _ in emitted])) + "\n")
                server.send(emitted)
                start = end


class StepLog:
    """Follows the log that `run` writes."""

    def __init__(self, path: Path) -> None:
        self.path, self.offset = path, 0

    def take(self) -> list[Step]:
        """The steps since the last call."""
        with self.path.open("rb") as log:
            log.seek(self.offset)
            lines = [line for line in log if line.endswith(b"\n")]
        self.offset += sum(map(len, lines))
        return [Step(*json.loads(line)) for line in lines]
