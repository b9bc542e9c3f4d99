"""Shards GPT-2 in this process, then has C++ processes continue your prompts."""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any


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
    add("-n", "--ranks", type=int, default=2, help="how many processes serve (default: 2)")
    add("--tokens", type=int, default=32, help="the most tokens to add to a prompt (default: 32)")
    add(
        "--model",
        default="distilbert/distilgpt2",
        help="a GPT-2 on the Hugging Face hub, or a folder (default: %(default)s)",
    )
    add("--shards", type=Path, metavar="FOLDER", help="keep the shards here")
    return parser.parse_args()


def say(progress: str) -> None:
    print(progress, file=sys.stderr)


def shard(model: str, ranks: int, folder: Path) -> Any:
    """Saves the model's shards, and returns its tokenizer."""
    say(f"Loading {model}")
    # These take seconds, which --help should not.
    import transformers
    from sharded_gpt2 import save_shards

    if (kind := transformers.AutoConfig.from_pretrained(model).model_type) != "gpt2":
        raise ValueError(f"{model} is a {kind} model, not a GPT-2")
    gpt2 = transformers.GPT2LMHeadModel.from_pretrained(model, dtype="float32")
    say(f"Scripting {ranks} shards into {folder}")
    warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")  # It is our subject.
    save_shards(gpt2, ranks, folder)
    return transformers.AutoTokenizer.from_pretrained(model)


def print_answer(prompt: str, replies: Iterator[str], tokenizer: Any) -> None:
    """Prints the text as the server's tokens arrive."""
    unprinted: list[int] = []
    for reply in replies:
        _rank, kind, detail = reply.rstrip().split(" ", 2)
        if kind == "token":
            unprinted.append(int(detail))
        text = tokenizer.decode(unprinted)
        if kind != "token":
            print(f"{prompt}{text}\n[{kind}: {detail}]", flush=True)
            return
        if not text.endswith("\N{REPLACEMENT CHARACTER}"):  # A character may span tokens.
            print(prompt + text, end="", flush=True)
            prompt, unprinted = "", []


def serve(prompts: Iterable[str], tokenizer: Any, folder: Path, ranks: int, tokens: int) -> int:
    command = [
        "dist-c10d",
        "launch",
        "-n",
        str(ranks),
        "--",
        "gpt2_server",
        str(folder),
        str(tokens),
    ]
    say(f"Running {' '.join(command)}")
    pipe = subprocess.PIPE
    with (
        contextlib.suppress(BrokenPipeError),  # The servers have said why they ended.
        subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as servers,
    ):
        assert servers.stdin and servers.stdout
        if servers.stdout.readline():
            say("Ready\n")
            for prompt in prompts:
                print(*tokenizer.encode(prompt), file=servers.stdin, flush=True)
                print_answer(prompt, servers.stdout, tokenizer)
    return servers.wait()


def main() -> int:
    arguments = parse_arguments()
    prompts = arguments.prompts
    if prompts == ["-"]:
        prompts = (line.rstrip("\n") for line in sys.stdin)
    with tempfile.TemporaryDirectory(prefix="gpt2-") as scratch:
        folder = arguments.shards or Path(scratch)
        try:
            tokenizer = shard(arguments.model, arguments.ranks, folder)
            return serve(prompts, tokenizer, folder, arguments.ranks, arguments.tokens)
        except (OSError, ValueError) as error:
            sys.exit(f"demo: {error}")
        except KeyboardInterrupt:
            return 130


if __name__ == "__main__":
    sys.exit(main())
