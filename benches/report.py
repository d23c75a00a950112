#!/usr/bin/env python3
"""Times `submeter report` and `export` over a month of made-up receipts, and gives their peak memory.

The receipts are spread evenly over 50 tenants, 4 models and 3 values of a tag. A million take 0.5 GB of disk.
"""

import argparse
import os
import sqlite3
import statistics
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path

MARCH_MICROSECONDS = 1_772_323_200_000_000
MONTH_MICROSECONDS = 31 * 86_400_000_000
COMMANDS = (
    "report --format json --by tenant",
    "report --format json --by tenant,model,tag:team",
    "report --format json --by day,tenant --since 2026-03-01T00:07 --until 2026-03-31T23:52",
    "export",
)
FILL = """
WITH RECURSIVE numbers(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < :count)
INSERT INTO entries
SELECT NULL, CAST(printf('%016d', n) AS BLOB), 'bench', :start + n * :step, :start + n * :step, 200000, 90000000, 'nvml',
    99000000, 4000, 90000, 1200000, (SELECT min(id) FROM rates), NULL, NULL, 'chat', 'tenant-' || abs(random() % 50),
    '{"team":"' || abs(random() % 3) || '"}', randomblob(16), 'model-' || abs(random() % 4), 'chat', 200, 'completed',
    2000000 + abs(random() % 9000000), 20000 + abs(random() % 900000), 900, 100, 50 + abs(random() % 500), 0, 1, 0.9,
    NULL, '{"span_id":1}'
FROM numbers
"""


def serve_once(binary: str, folder: Path) -> None:
    """Makes the ledger, or summarises what it holds, as a serving process does while receipts come in."""
    (folder / "settings.toml").write_text('energy.source = "estimate"\nlatency.time_to_first_token = "500ms"')
    command = [binary, "demo", "--seconds", "0", "--keep-running", "--listen", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
        url = next(word for line in demo.stdout or () for word in line.split() if word.startswith("http")).rstrip(",")
        command = [binary, "serve", "--upstream", url, "--listen", "0", "--admin", "0"]
        command += ["--data-dir", str(folder), "--config", str(folder / "settings.toml")]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as serve:
            next(line for line in serve.stderr or () if "listening" in line)
            serve.terminate()
            serve.communicate()
        demo.terminate()


def seconds_of(command: list[str]) -> float:
    start = time.monotonic()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.monotonic() - start


def megabytes_of(command: list[str]) -> float:
    """The peak, in a run of its own since it polls. A child's `ru_maxrss` would include this script's memory."""
    megabytes = 0.0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
        while child.poll() is None:
            status = Path(f"/proc/{child.pid}/status").read_text().splitlines()
            megabytes = next((int(line.split()[1]) / 1000 for line in status if line.startswith("VmHWM")), megabytes)
            time.sleep(0.005)
    return megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=os.path.abspath, help="a release build of submeter")
    parser.add_argument("receipts", type=int, nargs="*", default=[1_000_000, 10_000_000])
    args = parser.parse_args()
    for count in args.receipts:
        with tempfile.TemporaryDirectory() as name:
            serve_once(args.binary, Path(name))
            with closing(sqlite3.connect(Path(name) / "ledger.sqlite")) as ledger, ledger:
                ledger.execute("PRAGMA journal_mode = OFF")
                ledger.execute(FILL, {"count": count, "start": MARCH_MICROSECONDS, "step": MONTH_MICROSECONDS // count})
            serve_once(args.binary, Path(name))
            for command in COMMANDS:
                line = [args.binary, *command.split(), "--data-dir", name]
                megabytes, seconds = megabytes_of(line), statistics.median(seconds_of(line) for _ in range(3))
                print(f"{count:>11,} receipts {seconds:7.2f} s {megabytes:5.0f} MB  {command}", flush=True)


if __name__ == "__main__":
    main()
