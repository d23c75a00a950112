"""What the check prints and saves. Each result is saved when it is known, so a later failure loses nothing."""

import json
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import httpio


def rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [rounded(item) for item in value]
    return round(value, 4) if isinstance(value, float) else value


class Output:
    def __init__(self, folder: Path) -> None:
        self.folder, self.recording = folder, folder / "recording.jsonl"
        self.started = time.monotonic()
        self.results: dict[str, Any] = {}
        self.failures: list[str] = []
        folder.mkdir(parents=True, exist_ok=True)
        self.recording.unlink(missing_ok=True)

    def say(self, text: str) -> None:
        print(f"[{time.monotonic() - self.started:3.0f} s] {text}", flush=True)

    def show(self, label: str, value: object) -> None:
        self.say(f"{label}: {json.dumps(rounded(value))}")

    def fail(self, reason: str) -> None:
        self.say(f"FAILED: {reason}")
        self.failures.append(reason)
        self.save(failures=self.failures)

    def save(self, **sections: object) -> None:
        self.results |= sections | {"elapsed_seconds": time.monotonic() - self.started}
        draft = self.folder / "results.json.part"
        draft.write_text(json.dumps(rounded(self.results), indent=1) + "\n")
        draft.replace(self.folder / "results.json")

    def record(self, lines: Iterable[dict[str, Any]]) -> None:
        with self.recording.open("ab") as file:
            file.writelines(httpio.compact(rounded(line)) + b"\n" for line in lines)
