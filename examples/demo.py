"""Shards a language model in this process, then has C++ processes continue your prompts."""

import argparse
import contextlib
import importlib
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple


class Family(NamedTuple):
    kind: str
    """transformers' name for it, after which its folder here and its server are named."""
    title: str
    default_model: str
    saving: str


GPT2 = Family("gpt2", "GPT-2", "distilbert/distilgpt2", "Scripting")
LLAMA = Family("llama", "Llama", "HuggingFaceTB/SmolLM2-135M", "Compiling, for minutes each,")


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
        "--package",
        action="store_true",
        help="serve a Llama from AOTInductor packages, instead of a GPT-2 from TorchScript",
    )
    add(
        "--model",
        help=f"a name on the Hugging Face hub, or a folder (default: {GPT2.default_model}, or "
        f"with --package {LLAMA.default_model})",
    )
    add("--shards", type=Path, metavar="FOLDER", help="keep the shards here")
    return parser.parse_args()


def say(progress: str) -> None:
    print(progress, file=sys.stderr)


def shard(family: Family, name: str, ranks: int, folder: Path) -> Any:
    """Saves the model's shards, and returns its tokenizer."""
    say(f"Loading {name}")
    # These take seconds, which --help should not.
    import transformers

    sharder = importlib.import_module(f"{family.kind}.sharded_{family.kind}")
    if (kind := transformers.AutoConfig.from_pretrained(name).model_type) != family.kind:
        raise ValueError(f"{name} is a {kind} model, not a {family.title}")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    say(f"{family.saving} {ranks} shards into {folder}")
    warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")  # It is our subject.
    sharder.save_shards(model, ranks, folder)
    return transformers.AutoTokenizer.from_pretrained(name)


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


def serve(prompts: Iterable[str], tokenizer: Any, command: list[str]) -> int:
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
    family = LLAMA if arguments.package else GPT2
    prompts, ranks = arguments.prompts, arguments.ranks
    if prompts == ["-"]:
        prompts = (line.rstrip("\n") for line in sys.stdin)
    with tempfile.TemporaryDirectory(prefix=f"{family.kind}-") as scratch:
        folder = arguments.shards or Path(scratch)
        server = [f"{family.kind}_server", str(folder), str(arguments.tokens)]
        command = ["dist-c10d", "launch", "-n", str(ranks), "--", *server]
        try:
            tokenizer = shard(family, arguments.model or family.default_model, ranks, folder)
            return serve(prompts, tokenizer, command)
        except (OSError, ValueError) as error:
            sys.exit(f"demo: {error}")
        except KeyboardInterrupt:
            return 130


if __name__ == "__main__":
    sys.exit(main())
