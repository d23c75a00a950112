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
install_conda prometheus 'prometheus=2.34.0'
# focus-validator needs a later Python than the rest.
install_conda python3.12 'python=3.12'
PATH=$COMPONENTS_DIR/python3.12/bin:$PATH install_python focus "$here/focus-requirements.txt"
echo "$COMPONENTS_DIR"
