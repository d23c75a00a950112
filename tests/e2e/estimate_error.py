"""Measures how far submeter's token estimate is from the real counts, on real llama.cpp and real Ollama.

A relay between submeter and the server hides the counts, so that submeter estimates them from the text. The test
prompts are sent to a new submeter ("cold"), and again after it has seen the counts of other prompts ("learned").

    "$(tests/e2e/install.sh)/clients/bin/python" tests/e2e/estimate_error.py target/release/submeter
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import httpx
import servers
from hiding_relay import HIDE, hiding_relay
from samples import LESSONS, TESTS

import product

MAX_TOKENS = 96
ROW = "{:<10} {:<8} {:<7} {:>6} {:>9}   {:>5} {:>5} {:>5}   {:>5} {:>5} {:>5}"
LEGEND = """
mean, worst: the absolute error of one request. sum: the error of all requests' total.
tokens: the real total. non-ASCII: that share of the text's bytes, since the model chooses its own language."""


@dataclass
class Count:
    text: str
    real: int
    estimate: int


def chat(url: str, prompt: str, *, hide_counts: bool) -> httpx.Response:
    messages = [{"role": "user", "content": prompt}]
    body = {"model": servers.MODEL, "messages": messages, "max_tokens": MAX_TOKENS, "temperature": 0}
    headers = {HIDE: "1"} if hide_counts else {}
    response = httpx.post(f"{url}/v1/chat/completions", json=body, headers=headers, timeout=None).raise_for_status()
    source = response.headers["x-submeter-token-source"]
    if source != ("estimate" if hide_counts else "server"):
        raise RuntimeError(f"the counts for {prompt!r} came from the wrong source: {source}")
    return response


def measure(url: str) -> dict[tuple[str, str], list[Count]]:
    """By language and direction."""
    counts: dict[tuple[str, str], list[Count]] = {}
    for language, prompts in TESTS.items():
        for prompt in prompts:
            response = chat(url, prompt, hide_counts=True)
            usage, answer = json.loads(response.headers[HIDE]), response.json()["choices"][0]["message"]["content"]
            for direction, text, key in [("input", prompt, "prompt_tokens"), ("output", answer, "completion_tokens")]:
                estimate = int(response.headers[f"x-submeter-{direction}-tokens"])
                counts.setdefault((language, direction), []).append(Count(text, usage[key], estimate))
    return counts


def errors(counts: list[Count]) -> list[str]:
    each = [abs(count.estimate / count.real - 1) for count in counts]
    total = sum(count.estimate for count in counts) / sum(count.real for count in counts) - 1
    return [f"{mean(each):.0%}", f"{max(each):.0%}", f"{total:+.0%}"]


def rows(binary: Path, folder: Path, name: str, server: servers.Server) -> Iterator[str]:
    with hiding_relay(server.url) as relay, product.serve(binary, folder, {"relay": relay}) as meter:
        cold = measure(meter.url)
        for prompt in LESSONS:
            chat(meter.url, prompt, hide_counts=False)
        learned = measure(meter.url)
    for key, counts in cold.items():
        text = "".join(count.text for count in counts).encode()
        non_ascii = f"{mean(byte > 127 for byte in text):.0%}"
        tokens = sum(count.real for count in counts)
        yield ROW.format(name, *key, tokens, non_ascii, *errors(counts), *errors(learned[key]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", type=Path, help="a built submeter")
    binary = parser.parse_args().binary.resolve()

    print(ROW.format("", "", "", "", "", "cold", "", "", "learned", "", "").rstrip())
    print(ROW.format("server", "text", "side", "tokens", "non-ASCII", *["mean", "worst", "sum"] * 2), flush=True)
    for name, start in [("llama.cpp", servers.llama_cpp), ("Ollama", servers.ollama)]:
        with TemporaryDirectory() as temporary, start(Path(temporary)) as server:
            print(*rows(binary, Path(temporary), name, server), sep="\n", flush=True)
    print(LEGEND)


if __name__ == "__main__":
    main()
