#!/usr/bin/env bash
# Installs everything that the end-to-end tests run, at pinned versions, and prints the folder that holds it.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source-path=SCRIPTDIR source=../../examples/setup/install.sh
source "$here/../../examples/setup/install.sh"

install_llama_cpp
install_conda ollama 'ollama=0.24.0=cpu*'
install_models
install_python clients "$here/requirements.txt"
echo "$COMPONENTS_DIR"
