#!/usr/bin/env bash
# Reads a receipt with curl, in each place where it can be found.
#
# Usage: examples/curl.sh [URL of submeter] [MODEL]
set -euo pipefail

url=${1:-http://127.0.0.1:8787}
model=${2:-smollm2}
request='"model": "'$model'", "messages": [{"role": "user", "content": "What is the capital of France?"}]'
request+=', "max_tokens": 32, "temperature": 0'

call() {
    curl --silent --show-error --fail-with-body --header 'x-submeter-tenant: example' "$@"
}

echo "# Not streamed: the receipt's main figures are headers."
response=$(call --include "$url/v1/chat/completions" --header 'content-type: application/json' --data "{$request}") || {
    echo "$response" >&2
    exit 1
}
echo "$response"

printf '\n# The whole receipt can be looked up by its id, by the same tenant.\n'
id=$(tr -d '\r' <<<"$response" | sed -n 's/^x-submeter-id: //p')
call "$url/submeter/v1/receipts/$id"

printf '\n\n# Streamed: the receipt is a comment before the last event.\n'
call "$url/v1/chat/completions" --header 'content-type: application/json' --data "{$request, \"stream\": true}" |
    sed -n '/^: energy /,$p'
