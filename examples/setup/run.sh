# shellcheck shell=bash
# Starts and stops what the examples run. Sourced after install.sh.

# fail MESSAGE [LOG]
fail() {
    echo "error: $1${2:+ The end of $2:}" >&2
    [[ -z ${2:-} ]] || tail -n 20 "$2" >&2
    exit 1
}

# address_in LOG PID [N]: waits until the process says where it listens, for the Nth time.
address_in() {
    until grep -so 'listening on http://[^ ]*' "$1" | sed -n "${3:-1}s/listening on //p" | grep .; do
        kill -0 "$2" 2>/dev/null || fail "it stopped before it was ready." "$1"
        sleep 0.2
    done
}

# start COMMAND...: runs it in the background, in a process group of its own, so that `stop` reaches its children and
# Ctrl-C does not reach it. It would otherwise get two signals, and llama-server can hang on the second.
start() {
    set -m
    "$@" </dev/null &
    set +m
}

stop() {
    for pid in $(jobs -p); do
        kill -- "-$pid" 2>/dev/null || kill "$pid" 2>/dev/null || true
    done
    wait
}

# Sets `submeter` to the command that runs it.
find_submeter() {
    if [[ -n ${SUBMETER:-} ]]; then
        submeter=("$SUBMETER")
    elif command -v submeter >/dev/null; then
        submeter=(submeter)
    else
        need cargo "Install Rust, or set SUBMETER to a built submeter."
        cargo build --manifest-path "$PROJECT_DIR/Cargo.toml"
        # shellcheck disable=SC2034 # the examples use it
        submeter=(cargo run --quiet --manifest-path "$PROJECT_DIR/Cargo.toml" --)
    fi
}
