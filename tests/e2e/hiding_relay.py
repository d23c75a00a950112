"""A relay to a model server that can take the token counts out of a chat completion."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import httpx

# On a request: remove the counts. On its response: what they were, where submeter does not look.
HIDE = "x-hide-counts"


@contextmanager
def hiding_relay(upstream: str) -> Iterator[str]:
    """Gives its URL. A repeated request gets the first one's answer, so that two passes see the same text."""

    @cache
    def answer(path: str, body: bytes) -> bytes:
        return httpx.post(upstream + path, content=body, timeout=None).raise_for_status().content

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            response = httpx.get(upstream + self.path, timeout=None)
            self.reply(response.status_code, response.content)

        def do_POST(self) -> None:
            completion = json.loads(answer(self.path, self.rfile.read(int(self.headers["content-length"]))))
            hidden = None
            if HIDE in self.headers:
                completion.pop("timings", None)
                hidden = json.dumps(completion.pop("usage"))
            self.reply(200, json.dumps(completion, ensure_ascii=False).encode(), hidden)

        def reply(self, status: int, body: bytes, hidden: str | None = None) -> None:
            self.send_response_only(status)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(body)))
            if hidden:
                self.send_header(HIDE, hidden)
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
