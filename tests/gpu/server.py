"""vLLM's chat route in front of the engine. A prompt is one token a word, and an answer is exactly `max_tokens`."""

import asyncio
import json
import multiprocessing
import os
import socket
import time
import uuid
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import engine
import httpio

STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


def model_name(shape: str) -> str:
    return f"random-llama-{shape}"


def event(data: bytes) -> bytes:
    return b"%x\r\ndata: %s\n\n\r\n" % (len(data) + 8, data)


def usage(prompt: int, output: int, details: bool) -> dict[str, object]:
    counts: dict[str, object] = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
    return counts | {"prompt_tokens_details": {"cached_tokens": 0}} if details else counts


class Routes:
    def __init__(self, shape: str, to_engine: Connection) -> None:
        self.model, self.vocabulary = model_name(shape), engine.SHAPES[shape]["vocab_size"]
        self.to_engine = to_engine
        self.waiting: dict[str, asyncio.Queue[int]] = {}

    async def run(self, listener: socket.socket) -> None:
        loop, self.stopped = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self.to_engine.fileno(), self._deliver)
        if parent := multiprocessing.parent_process():  # a check that is killed must not leave the GPU occupied
            loop.add_reader(parent.sentinel, self.stopped.set)
        await asyncio.start_server(self._connection, sock=listener)
        await self.stopped.wait()

    def _deliver(self) -> None:
        try:
            emitted = self.to_engine.recv()
        except (EOFError, ConnectionError):
            self.stopped.set()
            return
        for name, token in emitted:
            if name in self.waiting:
                self.waiting[name].put_nowait(token)

    async def _connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                (method, path, _), headers = await httpio.read_head(reader)
                body = await httpio.read_body(reader, headers)
                if (method, path) == ("POST", "/v1/chat/completions"):
                    await self._chat(body, writer)
                elif (method, path) == ("GET", "/v1/models"):
                    card = {"id": self.model, "object": "model", "owned_by": "vllm", "max_model_len": engine.CONTEXT}
                    writer.write(httpio.message("HTTP/1.1 200 OK", {"object": "list", "data": [card]}))
                elif (method, path) == ("GET", "/health"):
                    writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")
                else:
                    writer.write(httpio.message("HTTP/1.1 404 Not Found", {"detail": "Not Found"}))

    async def _chat(self, body: bytes, writer: asyncio.StreamWriter) -> None:
        try:
            call = json.loads(body)
            words = [word for message in call["messages"] for word in message["content"].split()]
            prompt, output = len(words), int(call["max_tokens"])
            if not (prompt > 0 and 0 < output <= engine.CONTEXT - prompt):
                raise ValueError(f"a prompt and max_tokens are needed, together at most {engine.CONTEXT} tokens")
        except (ValueError, LookupError, TypeError, AttributeError) as reason:
            error = {"message": repr(reason), "type": "BadRequestError", "code": 400}
            writer.write(httpio.message("HTTP/1.1 400 Bad Request", {"error": error}))
            return

        name = str(call.get("request_id") or uuid.uuid4().hex)
        tokens = self.waiting[name] = asyncio.Queue[int]()
        self.to_engine.send(engine.Job(name, [zlib.crc32(word.encode()) % self.vocabulary for word in words], output))
        head = {"id": f"chatcmpl-{name}", "created": int(time.time()), "model": self.model}
        try:
            if call.get("stream"):
                await self._stream(writer, head, call.get("stream_options") or {}, tokens, prompt, output)
                return
            text = "".join([f" t{await tokens.get()}" for _ in range(output)])
            choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "length"}
            rest = {"object": "chat.completion", "choices": [choice], "usage": usage(prompt, output, details=True)}
            writer.write(httpio.message("HTTP/1.1 200 OK", head | rest))
        finally:
            del self.waiting[name]

    async def _stream(
        self,
        writer: asyncio.StreamWriter,
        head: dict[str, object],
        options: dict[str, bool],
        tokens: asyncio.Queue[int],
        prompt: int,
        output: int,
    ) -> None:
        head = head | {"object": "chat.completion.chunk"}
        continuous = options.get("include_usage") and options.get("continuous_usage_stats")

        def send(delta: dict[str, str], sent: int) -> None:
            choice = {"index": 0, "delta": delta, "finish_reason": "length" if sent == output else None}
            counts = {"usage": usage(prompt, sent, details=sent == 0)} if continuous else {}
            writer.write(event(httpio.compact(head | {"choices": [choice]} | counts)))

        writer.write(STREAM_HEAD)
        for sent in range(1, output + 1):
            token = await tokens.get()
            if sent == 1:  # as in vLLM, the role waits for the first token
                send({"role": "assistant", "content": ""}, 0)
            send({"content": f" t{token}"}, sent)
            await writer.drain()
        if options.get("include_usage"):
            writer.write(event(httpio.compact(head | {"choices": [], "usage": usage(prompt, output, details=True)})))
        writer.write(event(b"[DONE]") + b"0\r\n\r\n")


def _serve(shape: str, listener: socket.socket, to_engine: Connection) -> None:
    asyncio.run(Routes(shape, to_engine).run(listener))


@dataclass
class Server:
    port: int
    model: str
    facts: dict[str, Any]
    steps: engine.StepLog


@asynccontextmanager
async def running(shape: str, gpu_uuid: str | None, log_path: Path) -> AsyncIterator[Server]:
    """Starts the routes and the engine, a process each, and waits until the model is warm."""
    os.environ.update(CUDA_VISIBLE_DEVICES=gpu_uuid or "", HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
    spawn = multiprocessing.get_context("spawn")
    (to_engine, to_routes), (facts, ready) = spawn.Pipe(), spawn.Pipe(duplex=False)
    device = "cuda" if gpu_uuid else "cpu"
    # Our copies are closed once the children have theirs, so that the death of either is seen at once.
    with socket.create_server(("127.0.0.1", 0)) as listener, to_engine, to_routes, ready:
        port = listener.getsockname()[1]
        processes = [
            spawn.Process(target=engine.run, args=(shape, device, to_routes, ready, log_path), daemon=True),
            spawn.Process(target=_serve, args=(shape, listener, to_engine), daemon=True),
        ]
        for process in processes:
            process.start()
    try:
        try:
            described = await asyncio.to_thread(facts.recv)
        except EOFError:
            raise RuntimeError("the engine exited before it was ready") from None
        yield Server(port, model_name(shape), described, engine.StepLog(log_path))
    finally:
        for process in processes:
            process.kill()
