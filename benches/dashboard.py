#!/usr/bin/env python3
"""Times the dashboard in Chromium over a month of made-up receipts, and measures what its queries add to the sidecar.

Run it with the Python of the end-to-end tests, which has Playwright: target/components/clients/bin/python. Each time is
from the action until the figures are on the page, and is the median of five. The ledger is in the page cache.
"""

import argparse
import os
import random
import shutil
import sqlite3
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import urlopen

from ledgers import fill
from playwright.sync_api import sync_playwright  # type: ignore[import-not-found]
from report import BLOCK, oldest_response_id, serve_once

MONTH = "period=custom&from=2026-03-01&to=2026-03-31"
DAY = "period=custom&from=2026-03-15&to=2026-03-15"
FIRST_VIEW = ["#figures strong", "#bars svg", "#ranking tbody", "#receipts tbody"]
OWN_STATEMENT = "statement?month=2026-03&tenant=tenant-7"
QUERIES = (
    "overview",
    "usage?by=tenant",
    "search?sort=cost",
    "report.csv?by=day,tenant,model",
    "report?by=tenant",
    "statement?month=2026-03",
    OWN_STATEMENT,
)
RUNS = 5


@contextmanager
def sidecar(binary: str, folder: Path) -> Iterator[tuple[int, str]]:
    """Its process id and its dashboard's address. Its model server is the demo."""
    command = [binary, "demo", "--seconds", "0", "--keep-running", "--listen", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
        url = next(word for line in demo.stdout or () for word in line.split() if word.startswith("http")).rstrip(",")
        command = [binary, "serve", "--upstream", url, "--listen", "0", "--admin", "0", "--data-dir", str(folder)]
        command += ["--config", str(folder / "settings.toml")]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as serve:
            try:
                yield serve.pid, next(line for line in serve.stderr or () if "admin on" in line).split()[-1]
            finally:
                serve.terminate()
                demo.terminate()
                serve.communicate()


def megabytes(pid: int, field: str) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) / 1000 for line in lines if line.startswith(field))


def time_page(browser: Any, label: str, act: Callable[[Any], object], shows: list[str], start: str = "") -> None:
    times = []
    for _ in range(RUNS):
        with browser.new_context() as context:
            page = context.new_page()
            if start:
                page.goto(start)
                wait_for(page, FIRST_VIEW)
            began = time.monotonic()
            act(page)
            wait_for(page, shows)
            times.append(time.monotonic() - began)
    print(f"{statistics.median(times):8.3f} s  {label}", flush=True)


def wait_for(page: Any, selectors: list[str]) -> None:
    """Looks at every frame, which Playwright's own waits do not."""
    page.evaluate(
        """async (selectors) => {
            while (!selectors.every((one) => document.querySelector(one))) await new Promise(requestAnimationFrame);
        }""",
        selectors,
    )


def time_views(folder: Path, url: str, tenants: int) -> None:
    with closing(sqlite3.connect(folder / "ledger.sqlite")) as ledger:
        oldest = "SELECT lower(hex(id)), lower(hex(trace_id)) FROM entries WHERE account IS NULL ORDER BY sequence"
        own, trace = ledger.execute(oldest).fetchone()

    def go(view: str) -> Callable[[Any], object]:
        return lambda page: page.goto(f"{url}/#{view}", wait_until="commit")

    def change(view: str) -> Callable[[Any], object]:
        return lambda page: page.evaluate("(view) => { location.hash = view }", view)

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        time_page(browser, "first view of a day", go(DAY), FIRST_VIEW)
        time_page(browser, "first view of the month", go(MONTH), FIRST_VIEW)
        time_page(browser, "first view of one tenant's month", go(f"{MONTH}&tenant=tenant-7"), FIRST_VIEW)
        time_page(browser, "the month's costliest receipts", go(f"{MONTH}&receipts_sort=cost"), FIRST_VIEW)
        for kind, text in [("id", own), ("response id", oldest_response_id(folder)), ("trace id", trace)]:
            label = f"search for the oldest receipt by its {kind}"
            time_page(browser, label, change(f"find={text}"), ["#receipt .steps"], f"{url}/#{DAY}")
        name = f"tenant-{tenants - 1}"
        alone = [f"#ranking tbody tr:only-child a[href$='{name}']"]
        time_page(browser, "search for a tenant's name", change(f"{MONTH}&search={name}"), alone, f"{url}/#{MONTH}")


def measure_memory(binary: str, folder: Path, query: str) -> None:
    """Asks a new process three times."""
    with sidecar(binary, folder) as (pid, url):
        before, began, size = megabytes(pid, "VmRSS"), time.monotonic(), 0
        try:
            for _ in range(3):
                with urlopen(f"{url}/api/v1/{query}") as answer:
                    size = sum(map(len, iter(lambda: answer.read(1 << 20), b"")))
            outcome = f"{size / 1e6:.2f} MB"
        except HTTPError as refusal:
            outcome = f"refused with {refusal.code}"
        peak, kept = (megabytes(pid, field) - before for field in ("VmHWM", "VmRSS"))
        seconds = (time.monotonic() - began) / 3
        print(f"{seconds:8.3f} s  {peak:+4.0f} MB at the peak, {kept:+4.0f} MB after  {query} ({outcome})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=os.path.abspath, help="submeter, built with the profile `dist`")
    parser.add_argument("--receipts", type=int, default=1_000_000)
    parser.add_argument("--tenants", type=int, nargs="+", default=[50, 20_000, 100_000])
    args = parser.parse_args()
    for tenants in args.tenants:
        print(f"{args.receipts:,} receipts of {tenants:,} tenants", flush=True)
        order = random.Random(1).sample(range(tenants), tenants)

        def payer(number: int, order: list[int] = order) -> tuple[str, None, list[str]]:
            return f"tenant-{order[number % len(order)]}", None, []

        with tempfile.TemporaryDirectory() as name:
            fill(Path(name) / "ledger.sqlite", args.receipts, 3, payer)
            serve_once(args.binary, Path(name), summarise=True)
            with sidecar(args.binary, Path(name)) as (_, url):
                wait_for_id_hashes(Path(name))
                time_views(Path(name), url, tenants)
            for query in QUERIES:
                measure_memory(args.binary, Path(name), query)
            close = [args.binary, "statement", "--month", "2026-03", "--close", "--format", "csv", "--data-dir", name]
            subprocess.run(close, stdout=subprocess.DEVNULL, check=True)
            print("once the month is closed:")
            measure_memory(args.binary, Path(name), OWN_STATEMENT)


def wait_for_id_hashes(folder: Path) -> None:
    """A sidecar keeps them up as it goes, and a made-up ledger has none."""
    lag = "SELECT (SELECT max(sequence) FROM entries) - (SELECT ifnull(max(last), 0) FROM id_hashes)"
    with closing(sqlite3.connect(folder / "ledger.sqlite")) as ledger:
        while ledger.execute(lag).fetchall()[0][0] >= BLOCK:
            time.sleep(0.2)


if __name__ == "__main__":
    main()
