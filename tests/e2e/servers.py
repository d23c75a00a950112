"""Starts the real model servers on loopback, each on one thread."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from process import Process, environment, free_ports, running

HERE = Path(__file__).resolve().parent
COMPONENTS = Path(os.environ.get("COMPONENTS_DIR", HERE.parents[1] / "target/components"))
MODEL = "smollm2"
EMBEDDING_MODEL = "smollm2-embed"

# ChatML with Hermes tool calls, in Ollama's template language.
OLLAMA_TEMPLATE = """{{ if .Tools }}<|im_start|>system
You may call these functions: {{ range .Tools }}{{ .Function.Name }} {{ end }}<|im_end|>
{{ end }}{{ range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}{{ if .ToolCalls }}{{ range .ToolCalls }}<tool_call>
{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
</tool_call>{{ end }}{{ end }}<|im_end|>
{{ end }}<|im_start|>assistant
"""


@dataclass
class Server:
    url: str
    process: Process
    caches_prompts: bool


@contextmanager
def llama_cpp(
    folder: Path, *, embeddings: bool = False, caches_prompts: bool = False, port: int = 0
) -> Iterator[Server]:
    command: list[str | Path] = [COMPONENTS / "llama.cpp/bin/llama-server", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--threads", "1", "--ctx-size", "8192", "--parallel", "4", "--offline", "--no-ui", "--metrics"]
    if embeddings:
        command += ["--model", COMPONENTS / "models/embed.gguf", "--alias", EMBEDDING_MODEL, "--embeddings"]
    else:
        command += ["--model", COMPONENTS / "models/chat.gguf", "--alias", MODEL]
        command += ["--chat-template-file", HERE / "tools.jinja"]
    if not caches_prompts:
        # A cached prefix changes how sums are rounded, so the same request could get another answer.
        command += ["--no-cache-prompt", "--cache-ram", "0"]
    with running(command, folder / "llama-server.log", {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}) as process:
        yield Server(process.wait_for_log(r"listening on (http://\S+)\s")[1], process, caches_prompts)


@contextmanager
def ollama(folder: Path) -> Iterator[Server]:
    program, (port,) = COMPONENTS / "ollama/bin/ollama", free_ports(1)
    settings = {"HOME": str(folder), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    common = "PARAMETER num_thread 1\nPARAMETER num_ctx 2048\nPARAMETER temperature 0\n"
    modelfiles = {
        MODEL: f'FROM {COMPONENTS / "models/chat.gguf"}\nTEMPLATE """{OLLAMA_TEMPLATE}"""\n{common}',
        EMBEDDING_MODEL: f"FROM {COMPONENTS / 'models/embed.gguf'}\n{common}",
    }
    with running([program, "serve"], folder / "ollama.log", settings) as process:
        process.wait_for_log("Listening on")
        for name, modelfile in modelfiles.items():
            (folder / "Modelfile").write_text(modelfile)
            create: list[str | Path] = [program, "create", name, "--file", folder / "Modelfile"]
            subprocess.run(create, env=environment(settings), check=True, capture_output=True)
        yield Server(f"http://127.0.0.1:{port}", process, caches_prompts=True)
