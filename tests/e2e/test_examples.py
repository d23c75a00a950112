"""The examples run as their comments say."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest
from checks import RECEIPT_COMMENT
from process import PATIENCE_SECONDS, environment, running
from servers import COMPONENTS, HERE

EXAMPLES = HERE.parents[1] / "examples"


def output_of(*command):
    return subprocess.run(command, env=environment(), check=True, stdout=subprocess.PIPE, text=True).stdout


def processes_in_session(session):
    found = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(ProcessLookupError):
            if os.getsid(pid) == session:
                found.append(pid)
    return found


@pytest.mark.parametrize("server", ["llama_cpp", "ollama"], indirect=True)
def test_the_curl_client_shows_a_receipt_in_three_ways(meter):
    output = output_of(EXAMPLES / "curl.sh", meter.url)

    whole, streamed = meter.new_receipts()
    assert f"x-submeter-id: {whole['id']}" in output
    assert json.loads(re.search(r'^\{"schema_version".*', output, re.MULTILINE)[0]) == whole
    assert json.loads(RECEIPT_COMMENT.search(output)[1]) == streamed


@pytest.mark.parametrize("server", ["llama_cpp", "ollama"], indirect=True)
def test_the_python_client_shows_a_receipt_in_three_ways(meter):
    output = output_of(sys.executable, EXAMPLES / "client.py", meter.url)

    whole, streamed = meter.new_receipts()
    assert f"x-submeter-id: {whole['id']}" in output
    assert json.dumps(whole, indent=2) in output
    assert f"{streamed['input_tokens']} tokens in, {streamed['output_tokens']} out" in output


def test_the_llama_cpp_example_shows_a_receipt_and_stays_up_until_interrupted(binary, tmp_path):
    settings = {
        "SUBMETER": str(binary),
        "SUBMETER_LISTEN": "127.0.0.1:0",
        "SUBMETER_ADMIN": "127.0.0.1:0",
        "SUBMETER_DATA_DIR": str(tmp_path / "ledger"),
        "LLAMA_ARG_THREADS": "1",
    }
    with running([EXAMPLES / "llama-cpp.sh"], tmp_path / "example.log", settings) as example:
        try:
            example.wait_for_log("Press Ctrl-C")
            url = example.wait_for_log(r"metered at (\S+)/v1")[1]
            shown = json.loads(RECEIPT_COMMENT.search(example.log())[1])
            lookup = f"{url}/submeter/v1/receipts/{shown['id']}"

            assert "Paris" in example.log()
            assert (shown["outcome"], shown["token_source"]) == ("completed", "server")
            assert httpx.get(lookup, headers={"x-submeter-tenant": "example"}, timeout=None).json() == shown
            assert len(processes_in_session(example.popen.pid)) == 3
        finally:
            # A terminal signals the whole group.
            os.killpg(example.popen.pid, signal.SIGINT)
            status = example.popen.wait(PATIENCE_SECONDS)
        assert (status, processes_in_session(example.popen.pid)) == (0, [])
        assert "second interrupt" not in (COMPONENTS / "llama-server.log").read_text()


def test_the_llama_cpp_example_says_when_micromamba_is_missing(tmp_path):
    (tmp_path / "bin").mkdir()
    for program in ["bash", "curl", "dirname", "mkdir", "rm"]:
        (tmp_path / "bin" / program).symlink_to(shutil.which(program))
    settings = {"PATH": str(tmp_path / "bin"), "COMPONENTS_DIR": str(tmp_path / "components")}

    result = subprocess.run([EXAMPLES / "llama-cpp.sh"], env=settings, capture_output=True, text=True, check=False)

    assert result.returncode == 1
    assert "micromamba is not on PATH" in result.stderr
