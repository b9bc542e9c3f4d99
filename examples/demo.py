"""Shards a language model, then has a C++ program continue your prompts."""

import argparse
import contextlib
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

TRACED_MODEL, COMPILED_MODEL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/dev demo", description=__doc__)
    add = parser.add_argument
    add(
        "prompts",
        nargs="*",
        default=["Researchers at the university said the new telescope"],
        metavar="PROMPT",
        help="text to continue; - reads one prompt after another from the standard input",
    )
    add("-n", "--ranks", default="2", help="how many processes serve (default: 2)")
    add("--tokens", default="32", help="the most tokens to add to a prompt (default: 32)")
    add("--package", action="store_true", help="compile packages, for minutes, and not TorchScript")
    add(
        "--model",
        help=f"a name on the Hugging Face hub, or a folder (default: {TRACED_MODEL}, or with "
        f"--package {COMPILED_MODEL})",
    )
    add("--shards", metavar="FOLDER", help="keep the shards here")
    return parser.parse_args()


def announced(*command: str) -> tuple[str, ...]:
    print("$", shlex.join(command), file=sys.stderr)
    return command


def print_answer(prompt: str, replies: Iterator[str], tokenizer: Any) -> None:
    """Prints the text as the server's tokens arrive."""
    unprinted: list[int] = []
    for reply in replies:
        kind, detail = reply.rstrip().split(" ", 1)
        if kind == "token":
            unprinted.append(int(detail))
        text = tokenizer.decode(unprinted)
        if kind != "token":
            print(f"{prompt}{text}\n[{kind}: {detail}]", flush=True)
            return
        if not text.endswith("\N{REPLACEMENT CHARACTER}"):  # A character may span tokens.
            print(prompt + text, end="", flush=True)
            prompt, unprinted = "", []


def serve(prompts: Iterable[str], model: str, command: tuple[str, ...]) -> int:
    from transformers import AutoTokenizer  # It takes seconds, which --help should not.

    tokenizer, pipe = AutoTokenizer.from_pretrained(model), subprocess.PIPE
    with (
        contextlib.suppress(BrokenPipeError),  # The server has said why it ended.
        subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as server,
    ):
        assert server.stdin and server.stdout
        if server.stdout.readline():
            for prompt in prompts:
                print(*tokenizer.encode(prompt), file=server.stdin, flush=True)
                print_answer(prompt, server.stdout, tokenizer)
    return server.wait()


def main() -> int:
    arguments = parse_arguments()
    model = arguments.model or (COMPILED_MODEL if arguments.package else TRACED_MODEL)
    prompts = arguments.prompts
    if prompts == ["-"]:
        prompts = (line.rstrip("\r\n") for line in sys.stdin)
    with tempfile.TemporaryDirectory(prefix="shards-") as scratch:
        folder = arguments.shards or scratch
        options = ["-n", arguments.ranks, "-o", folder, "--dtype", "float32"]
        if not arguments.package:
            options.append("--trace")
        return subprocess.call(announced("dist-c10d", "shard", model, *options)) or serve(
            prompts, model, announced("text_server", folder, arguments.tokens)
        )


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
