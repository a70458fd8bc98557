"""Run each command and each model once, on tiny data, to show that an installation has all that they import.

The `transformers` models are tiny and random, but `open_vocab` gets the real tokenizers of its defaults, which have
further dependencies. .ci/servers tests `serve`.
"""

import contextlib
import io
import json
import logging
import os
import shlex
import sys
import tempfile
import threading
import time
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import transformers as hf
from huggingface_hub import snapshot_download

import zsvqa_hf
from zsvqa_hf.cli import main
from zsvqa_hf.cli.commands import COMMANDS
from zsvqa_hf.models import MODELS
from zsvqa_hf.models.open_vocab.recipe import FLAN_T5, SIGLIP
from zsvqa_hf.sources.demo import write_demo

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests" / "support"))  # the package itself needs pytest
from tiny_encoders import save_encoder  # noqa: E402
from tiny_vlms import save_vlm  # noqa: E402

SCRIPT = """
setup
prepare source data
audit data
run source experiment --models bow --epochs 1
train --data data --config paired_seen --model bow --output seen --epochs 1
train --data data --config paired_unseen --model bow --output unseen --epochs 1
effect --data data --seen seen --unseen unseen
{train} img --output img --image-encoder resnet18
{train} bow_resnet --output bow_resnet --image-encoder resnet18
{train} lstm_vgg --output lstm_vgg --image-encoder resnet18
{train} open_vocab --output open_vocab --image-encoder siglip --text-encoder bert --language-model t5
{train} {fusion}:Fusion --output fusion --image-encoder resnet18
{train} llava --output lora
predict open_vocab {rows} --output open_vocab.json
predict llava {rows} --output llava.json
predict served --server {server} {rows} --output served.json
ask lora {image} "What color is it?"
score --data data --pred_ann llava.json
compare lstm_vgg bow_resnet --data data
export data exported --with-images
score --data exported --pred_ann served.json
report data lstm_vgg open_vocab --output report
profile data --output profile.html
"""


class ChatServer(BaseHTTPRequestHandler):
    """Answers "yes" to any chat request."""

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "yes"}}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [choice]}).encode())

    def log_message(self, *_: object) -> None:
        pass


def save_with_real_tokenizer(directory: Path, repository: str, auto_class: type) -> None:
    """A tiny random encoder with the tokenizer's files as they are on the Hub."""
    save_encoder(directory, directory.name)
    for path in directory.glob("tokenizer*"):
        path.unlink()
    snapshot_download(repository, allow_patterns=["tokenizer*", "special_tokens*", "spiece.model"], local_dir=directory)
    config = hf.AutoConfig.from_pretrained(directory)
    getattr(config, "text_config", config).vocab_size = len(hf.AutoTokenizer.from_pretrained(directory))
    auto_class.from_config(config).save_pretrained(directory)


def run_command(line: str) -> bool:
    """Run a command in this process, to save the imports, and return whether it succeeded. Only a failure prints."""
    start, status, output = time.perf_counter(), None, io.StringIO()
    try:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            main(shlex.split(line))
    except SystemExit as error:
        status = error.code
    except Exception:
        status = traceback.format_exc()
    logging.getLogger("zsvqa_hf").handlers.clear()  # they write to `output`
    sys.stderr.write(f"{'FAILED' if status else 'ok':6} {time.perf_counter() - start:5.1f} s  zsvqa {line}\n")
    if status:
        sys.stderr.write(f"{output.getvalue()}{status}\n")
    return not status


if __name__ == "__main__":
    assert Path(zsvqa_hf.__file__).parent != ROOT / "zsvqa_hf", "install the wheel, not the checkout"
    server = ThreadingHTTPServer(("127.0.0.1", 0), ChatServer)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["ZSVQA_CACHE"] = str(Path(scratch, "cache"))
        write_demo(Path("source"), images=60)
        save_encoder(Path("bert"), "bert")
        save_vlm(Path("llava"), "llava")
        save_with_real_tokenizer(Path("siglip"), SIGLIP, hf.AutoModel)
        save_with_real_tokenizer(Path("t5"), FLAN_T5, hf.AutoModelForSeq2SeqLM)
        script = SCRIPT.format(
            train="train --data data --config zero_shot --epochs 1 --model",
            rows="--data data --config zero_shot --split test",
            fusion=shlex.quote(str(ROOT / "examples/fusion.py")),
            image=next(Path("source").rglob("*.jpg")),
            server=f"http://127.0.0.1:{server.server_port}/v1",
        )
        lines = script.strip().splitlines()
        outcomes = [run_command(line) for line in lines]
    untested = set(COMMANDS) - {"serve", *(line.split()[0] for line in lines)}
    untested |= {model for model in MODELS if f"--model {model} " not in script}
    sys.exit(f"Add {', '.join(sorted(untested))} to {__file__}." if untested else not all(outcomes))
