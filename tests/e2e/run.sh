#!/usr/bin/env bash
# Runs submeter between real SDKs and real servers, which it installs itself.
#
# Usage: tests/e2e/run.sh BINARY [pytest arguments]
# Needs apt, micromamba, Python 3.11 and curl. Installs are kept in $COMPONENTS_DIR (default: target/components).
set -euo pipefail

if [[ ! -f ${1:-} || ! -x $1 ]]; then
    echo "usage: $0 BINARY [pytest arguments], where BINARY is a built submeter" >&2
    exit 2
fi
here=$(cd "$(dirname "$0")" && pwd)
SUBMETER=$(realpath "$1")
COMPONENTS_DIR=$("$here/install.sh")
export SUBMETER COMPONENTS_DIR

cd "$here"
exec "$COMPONENTS_DIR/clients/bin/python" -m pytest "${@:2}"
