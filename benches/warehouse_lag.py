#!/usr/bin/env python3
"""Measures how long a serving fleet's receipts take to reach the warehouse.

It starts a PostgreSQL and the sidecars on this machine, all at once and on an empty database. Each sidecar then gets a
request a second, for the demo's simulated server. A receipt's lag is from its request's end to PostgreSQL's commit.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.request import Request, urlopen

from postgres import postgres

BODY = json.dumps({"model": "simulated-8b", "max_tokens": 1, "messages": [{"role": "user", "content": "Hello"}]})
LAGS = """SELECT count(*), percentile_disc(ARRAY[0.5, 0.99, 1]) WITHIN GROUP (
    ORDER BY round(extract(epoch FROM pg_xact_commit_timestamp(xmin) - ended_at), 2))
    FROM submeter_private.entries WHERE account IS NULL"""


@contextmanager
def running(command: list[str], log: Path) -> Iterator[None]:
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            yield
        finally:
            process.terminate()


def address(log: Path, line_with: str) -> str:
    """Waits for a line of a log, and returns the first URL in it."""
    for _ in range(600):
        for line in log.read_text().splitlines():
            if line_with in line:
                return next(word for word in line.split() if word.startswith("http")).rstrip(",")
        time.sleep(0.1)
    raise SystemExit(f"it did not start:\n{log.read_text()}")


def send(url: str, start: float, seconds: int) -> None:
    for second in range(seconds):
        time.sleep(max(0, start + second - time.monotonic()))
        with urlopen(
            Request(f"{url}/v1/chat/completions", BODY.encode(), {"content-type": "application/json"})
        ) as answer:
            answer.read()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=os.path.abspath, help="submeter, built with the profile `dist`")
    parser.add_argument("programs", type=lambda path: Path(path).resolve(), help="the folder with initdb and pg_ctl")
    parser.add_argument("--instances", type=int, default=100)
    parser.add_argument("--seconds", type=int, default=60)
    args = parser.parse_args()
    settings = ["track_commit_timestamp = on", f"max_connections = {2 * args.instances + 10}"]
    with tempfile.TemporaryDirectory() as name, postgres(args.programs, settings) as server, ExitStack() as stack:
        demo, logs = Path(name, "demo.log"), [Path(name, f"node-{number}.log") for number in range(args.instances)]
        stack.enter_context(running([args.binary, "demo", "--seconds", "0", "--keep-running", "--listen", "0"], demo))
        serve = [args.binary, "serve", "--upstream", address(demo, "http"), "--listen", "0", "--admin", "0"]
        for log in logs:
            config = log.with_suffix(".toml")
            config.write_text(f'instance = "{log.stem}"\ndata_dir = "{log.stem}"\nenergy.source = "estimate"')
            stack.enter_context(running([*serve, "--config", str(config), "--warehouse", server.url()], log))
        urls, start = [address(log, "listening on") for log in logs], time.monotonic()
        with ThreadPoolExecutor(len(urls)) as clients:
            sent = [
                clients.submit(send, url, start + place / len(urls), args.seconds) for place, url in enumerate(urls)
            ]
        for client in sent:
            client.result()
        # A sidecar that is stopped ships at once, which would shorten the last lags.
        time.sleep(10)
        count, lags = server.sql(LAGS).split("|")
        median, p99, longest = lags.strip("{}").split(",")
        print(f"{count} of {args.instances * args.seconds} receipts from {args.instances} sidecars have arrived")
        print(f"lag: {median} s at the median, {p99} s at p99, {longest} s at most")


if __name__ == "__main__":
    main()
