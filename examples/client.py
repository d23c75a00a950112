"""Reads a receipt with the openai SDK (pip install openai), in each place where it can be found."""

import argparse
import json
from typing import Any

from openai import OpenAI
from openai.types.chat import ChatCompletionMessageParam

MESSAGES: list[ChatCompletionMessageParam] = [{"role": "user", "content": "What is the capital of France?"}]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("url", nargs="?", default="http://127.0.0.1:8787", help="where submeter listens")
parser.add_argument("model", nargs="?", default="smollm2")
args = parser.parse_args()
client = OpenAI(base_url=f"{args.url}/v1", api_key="unused", default_headers={"x-submeter-tenant": "example"})

print("# Not streamed: the receipt's main figures are headers.")
response = client.chat.completions.with_raw_response.create(
    model=args.model, messages=MESSAGES, max_tokens=32, temperature=0
)
print(response.parse().choices[0].message.content)
for name, value in response.headers.items():
    if name.startswith("x-submeter-"):
        print(f"{name}: {value}")

print("\n# The whole receipt can be looked up by its id, by the same tenant.")
receipt: Any = client.get(f"{args.url}/submeter/v1/receipts/{response.headers['x-submeter-id']}", cast_to=object)
print(json.dumps(receipt, indent=2))

print("\n# Streamed: the SDK hides comments, so ask for the receipt as a field of the final usage frame.")
stream = client.chat.completions.create(
    model=args.model,
    messages=MESSAGES,
    max_tokens=32,
    temperature=0,
    stream=True,
    extra_headers={"x-submeter-receipt": "inline"},
)
for chunk in stream:
    for choice in chunk.choices:
        print(choice.delta.content or "", end="", flush=True)
    if receipt := getattr(chunk, "submeter", None):
        print(
            f"\n{receipt['input_tokens']} tokens in, {receipt['output_tokens']} out, "
            f"{receipt['energy_joules']} J ({receipt['energy_source']}), "
            f"{receipt['cost']:.9f} {receipt['currency']}, {receipt['carbon_g_co2eq']:.6f} g CO2e"
        )
