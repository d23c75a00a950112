#!/usr/bin/env bash
# Installs llama.cpp and a small real model, puts submeter in front, shows a receipt, and stays up until Ctrl-C.
# Needs micromamba, Python 3.11 or later, and curl. The first run fills about 1.5 GB.
#
#   COMPONENTS_DIR     where installs and logs are kept (default: target/components)
#   SUBMETER           the binary (default: submeter on PATH, else built with cargo)
#   SUBMETER_DATA_DIR  the ledger's folder (default: ledger in COMPONENTS_DIR)
#
# submeter reads its other variables itself, such as SUBMETER_LISTEN and SUBMETER_CONFIG.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source-path=SCRIPTDIR source=setup/install.sh
source "$here/setup/install.sh"
# shellcheck source-path=SCRIPTDIR source=setup/run.sh
source "$here/setup/run.sh"

need curl "Install it, then run this again."
install_llama_cpp
install_models

find_submeter
ledger=${SUBMETER_DATA_DIR:-$COMPONENTS_DIR/ledger}
llama_log=$COMPONENTS_DIR/llama-server.log
submeter_log=$COMPONENTS_DIR/submeter.log
# Emptied here, or the last run's address could be read before the new process opens its log.
: >"$llama_log"
: >"$submeter_log"

trap stop EXIT
trap 'exit 0' INT TERM

start "$COMPONENTS_DIR/llama.cpp/bin/llama-server" --model "$COMPONENTS_DIR/models/chat.gguf" --alias smollm2 \
    --host 127.0.0.1 --port 0 --ctx-size 4096 --parallel 4 --offline --no-ui >>"$llama_log" 2>&1
upstream=$(address_in "$llama_log" $!)

start "${submeter[@]}" serve --upstream "$upstream" --data-dir "$ledger" >>"$submeter_log" 2>&1
url=$(address_in "$submeter_log" $!)
# It says where its figures come from, and which are assumptions.
cat "$submeter_log"

echo
"$here/curl.sh" "$url"
cat <<EOF

llama.cpp is metered at $url/v1. From another terminal, try:
  $here/curl.sh $url
  python3 $here/client.py $url    # after pip install openai
  ${submeter[*]} report --data-dir $ledger
Press Ctrl-C to stop.
EOF
wait $!
