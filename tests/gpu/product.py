"""Starts, stops and questions a submeter binary."""

import asyncio
import json
import os
import socket
import subprocess
from pathlib import Path
from typing import Any


def free_ports(count: int) -> list[int]:
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [probe.getsockname()[1] for probe in probes]
    for probe in probes:
        probe.close()
    return ports


class Product:
    def __init__(self, binary: str, folder: Path, log_path: Path) -> None:
        self.binary, self.log_path = binary, log_path
        self.config, self.data_dir = folder / "submeter.toml", folder / "data"
        # The user's own settings would win over the file, or send these receipts to a real collector.
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(("SUBMETER_", "OTEL_"))}
        self.process: asyncio.subprocess.Process | None = None

    async def start(self, upstream_port: int, gpu_uuid: str | None) -> int:
        """Returns the proxy's port as soon as it listens."""
        source = f'source = "nvml"\ndevices = ["{gpu_uuid}"]' if gpu_uuid else 'source = "estimate"'
        self.config.write_text(f"[energy]\n{source}\n")
        port, admin_port = free_ports(2)
        command = [self.binary, "serve", "--config", str(self.config), "--data-dir", str(self.data_dir)]
        command += ["--upstream", f"http://127.0.0.1:{upstream_port}"]
        command += ["--listen", f"127.0.0.1:{port}", "--admin", f"127.0.0.1:{admin_port}"]
        with self.log_path.open("w") as log:
            self.process = await asyncio.create_subprocess_exec(*command, env=self.env, stdout=log, stderr=log)
        async with asyncio.timeout(20):
            while self.process.returncode is None:
                try:
                    (await asyncio.open_connection("127.0.0.1", port))[1].close()
                    return port
                except OSError:
                    await asyncio.sleep(0.005)
        raise RuntimeError(f"submeter exited with {self.process.returncode}:\n{self.log_path.read_text()}")

    async def stop(self) -> int:
        """Sends SIGTERM and returns the exit status."""
        assert self.process
        self.process.terminate()
        return await asyncio.wait_for(self.process.wait(), 20)

    def kill(self) -> None:
        if self.process and self.process.returncode is None:
            self.process.kill()

    def _run(self, *arguments: str) -> str:
        command = [self.binary, *arguments, "--data-dir", str(self.data_dir)]
        return subprocess.run(command, env=self.env, check=True, stdout=subprocess.PIPE, text=True, timeout=5).stdout

    def totals(self) -> dict[str, Any]:
        return dict(json.loads(self._run("report", "--format", "json"))["totals"])

    def receipts(self) -> dict[str, dict[str, Any]]:
        lines = self._run("export", "--format", "jsonl").splitlines()
        return {receipt["id"]: receipt for receipt in map(json.loads, lines)}
