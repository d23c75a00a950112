#!/usr/bin/env bash
# Sends three tagged loads through submeter with GuideLLM (short chat, long context, and retrieval with embeddings),
# then compares what they cost. It installs and starts llama.cpp, unless you name your own servers:
#
#   CHAT_URL=http://127.0.0.1:8000 EMBEDDINGS_URL=http://127.0.0.1:8080 TOKENIZER=Qwen/Qwen3-8B \
#       SCALE=8 REQUESTS=200 STREAMS=16 examples/characterise.sh --owned 1.10 --rented 2.50 --api 0.15/0.60
#
# Arguments go to `submeter compare`, in place of the example quotes. Its table by load holds for these sizes and
# streams; its month assumes this run's mix, with the pauses between loads as idle time.
# Needs micromamba and Python 3.11 or later. The first run fills about 4 GB.
#
#   CHAT_URL, EMBEDDINGS_URL      your servers, on the devices that submeter meters; both or neither
#   CHAT_MODEL, EMBEDDINGS_MODEL  their models (default: the first that each lists)
#   TOKENIZER                     a Hugging Face name or a folder, which sizes the prompts (default: SmolLM2's)
#   SCALE                         multiplies the lengths of chat prompts and answers (default: 1)
#   REQUESTS                      chat requests in each load, which sets how long it lasts (default: 8)
#   STREAMS                       requests in flight (default: 2)
#   THREADS                       for each llama.cpp (default: 1)
#   SETTINGS                      a submeter settings file without upstreams, for your sensor and rates
#   COMPONENTS_DIR                where installs and runs are kept (default: target/components)
#   SUBMETER                      the binary (default: submeter on PATH, else built with cargo)
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source-path=SCRIPTDIR source=setup/install.sh
source "$here/setup/install.sh"
# shellcheck source-path=SCRIPTDIR source=setup/run.sh
source "$here/setup/run.sh"

: "${TOKENIZER:=HuggingFaceTB/SmolLM2-135M-Instruct}" "${SCALE:=1}" "${REQUESTS:=8}" "${STREAMS:=2}" "${THREADS:=1}"
(($#)) || set -- --owned 0.40 --rented 0.80 --region DE=0.20 --api 0.15/0.60
# PyTorch comes from conda-forge because pip's brings gigabytes of CUDA, which a client has no use for.
pytorch='pytorch=2.13.0=cpu*py312*' guidellm='guidellm==0.8.1'

create_guidellm() {
    create_conda_environment "$pytorch" "$1"
    "$1/bin/python" -m pip install --quiet "$guidellm"
}

# start_llama_cpp MODEL FLAGS...
start_llama_cpp() {
    OMP_NUM_THREADS=$THREADS MKL_NUM_THREADS=$THREADS start "$COMPONENTS_DIR/llama.cpp/bin/llama-server" \
        --model "$COMPONENTS_DIR/models/$1.gguf" --host 127.0.0.1 --port 0 --threads "$THREADS" --parallel "$STREAMS" \
        --offline --no-ui "${@:2}" >"$run/llama-$1.log" 2>&1
}

# send LOAD ROUTE URL MODEL COUNT SIZES
send() {
    local name=$run/$1.${2%/*} errors
    echo "Sending $1: $5 requests to /v1/$2, with $6"
    # A count, not a time limit, which would cut the last requests short. A new seed, or prompts would be cached.
    GUIDELLM__MAX_WORKER_PROCESSES=$(((STREAMS + 31) / 32)) start "$COMPONENTS_DIR/guidellm/bin/guidellm" run \
        --backend '{"kind": "openai_http", "target": "'"$3"'", "model": "'"$4"'", "request_format": "/v1/'"$2"'",
            "validate_backend": false, "extras": {"headers": {"x-submeter-tags": "load='"$1"'"}}}' \
        --data "kind=synthetic_text,$6" --tokenizer "kind=huggingface_auto,model=$TOKENIZER" \
        --profile "kind=concurrent,streams=$STREAMS" --constraint "kind=max_requests,count=$5" \
        --seed "kind=static,value=$RANDOM" --output "kind=json,path=$name.json" --disable-progress \
        >"$name.log" 2>&1
    wait $! || fail "GuideLLM failed." "$name.log"
    # GuideLLM exits with 0 even if every request fails.
    errors=$("$COMPONENTS_DIR/guidellm/bin/python" -c 'import json, sys
print(json.load(sys.stdin)["benchmarks"][0]["metrics"]["request_totals"]["errored"])' <"$name.json")
    ((errors == 0)) || fail "$errors of $5 requests failed. The reasons are under \"error\" in $name.json."
}

for name in SCALE REQUESTS STREAMS THREADS; do
    [[ ${!name} =~ ^[1-9][0-9]*$ ]] || fail "$name must be a whole number above zero."
done
[[ ${CHAT_URL:+set} == "${EMBEDDINGS_URL:+set}" ]] || fail "set both CHAT_URL and EMBEDDINGS_URL, or neither."

find_submeter
install_once guidellm "$pytorch $guidellm" create_guidellm
run=$(mktemp -d "$COMPONENTS_DIR/characterise-XXXXXX")
echo "The ledger is $run/ledger, with the logs and GuideLLM's reports beside it."

trap stop EXIT
trap 'exit 130' INT TERM

if [[ -z ${CHAT_URL:-} ]]; then
    install_llama_cpp
    install_models
    start_llama_cpp chat --alias smollm2 --ctx-size $((STREAMS * SCALE * 1280))
    CHAT_URL=$(address_in "$run/llama-chat.log" $!)
    start_llama_cpp embed --alias smollm2-embed --ctx-size $((STREAMS * 256)) --embeddings
    EMBEDDINGS_URL=$(address_in "$run/llama-embed.log" $!)
fi

# These would override the two upstreams.
unset SUBMETER_UPSTREAM SUBMETER_LISTEN
export SUBMETER_CONFIG=$run/submeter.toml SUBMETER_DATA_DIR=$run/ledger
{
    cat "${SETTINGS:-/dev/null}"
    printf '\n[[upstreams]]\nname = "%s"\nurl = "%s"\nlisten = "127.0.0.1:0"\n' \
        chat "$CHAT_URL" embeddings "$EMBEDDINGS_URL"
} >"$SUBMETER_CONFIG"
start "${submeter[@]}" serve --admin 127.0.0.1:0 >"$run/submeter.log" 2>&1
chat=(chat/completions "$(address_in "$run/submeter.log" $! 1)" "${CHAT_MODEL:-}")
embed=(embeddings "$(address_in "$run/submeter.log" $! 2)" "${EMBEDDINGS_MODEL:-}")
# It says where its figures come from, and which are assumptions.
cat "$run/submeter.log"

echo
send short-chat "${chat[@]}" "$REQUESTS" "prompt_tokens=$((SCALE * 32)),output_tokens=$((SCALE * 64))"
send long-context "${chat[@]}" "$REQUESTS" "prompt_tokens=$((SCALE * 1024)),output_tokens=$((SCALE * 32))"
# For each answer, four passages are embedded, and the prompt is as long as the passages retrieved.
send retrieval "${embed[@]}" $((REQUESTS * 4)) prompt_tokens=96
send retrieval "${chat[@]}" "$REQUESTS" "prompt_tokens=$((SCALE * 4 * 96)),output_tokens=$((SCALE * 32))"
# Once submeter has stopped, its ledger is complete.
stop

echo
"${submeter[@]}" report --by tag:load,operation,outcome
printf '\n$ submeter compare --by tag:load %s\n' "$*"
"${submeter[@]}" compare --by tag:load "$@"
