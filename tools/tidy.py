"""Runs clang-tidy on every C++ file of a configured build, one process per core."""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Flags that only GCC knows, or that would differ from those of the precompiled header.
DROPPED = re.compile(r" -Winvalid-pch| -Wno-tsan| -Wno-dangling-reference| -Werror| -O\w| -flto")
PRECOMPILED = re.compile(r" -include (\S*cmake_pch\.hxx)")
CORE = Path(__file__).resolve().parents[1] / "csrc"


def precompile(command: str, clang: Path, output: Path) -> None:
    """Makes clang's own form of GCC's precompiled header, which halves the time of each file."""
    _compiler, *flags = shlex.split(PRECOMPILED.sub("", command).partition(" -o ")[0])
    flags += ["-w", "-fpch-instantiate-templates", "-x", "c++-header"]
    subprocess.run([clang, *flags, *PRECOMPILED.findall(command), "-o", output], check=True)


def sources_of(file: str) -> set[str]:
    """The file itself, unless the build made it of sources that it includes."""
    if "/Unity/" not in file:
        return {file}
    return {str(CORE / name) for name in re.findall(r'#include "(.+)"', Path(file).read_text())}


def each_source_once(files: list[str]) -> list[str]:
    """The fuzzers and ThreadSanitizer build some of the library's sources again."""
    seen: set[str] = set()
    kept = []
    for file in sorted(files, key=lambda file: -len(sources_of(file))):
        if not sources_of(file) <= seen:
            seen |= sources_of(file)
            kept.append(file)
    return kept


def write_database(build: Path, clang: Path) -> list[str]:
    """Writes the build's commands as clang takes them, and returns the files."""
    commands = {
        entry["file"]: {**entry, "command": DROPPED.sub("", entry["command"])}
        for entry in reversed(json.loads((build / "compile_commands.json").read_text()))
        if not Path(entry["file"]).is_relative_to(build) or "/Unity/" in entry["file"]
    }
    header = build / "tidy" / "tensors.pch"
    header.parent.mkdir(exist_ok=True)
    users = [entry for _, entry in sorted(commands.items()) if PRECOMPILED.search(entry["command"])]
    precompile(users[0]["command"], clang, header)
    for entry in users:
        entry["command"] = PRECOMPILED.sub(lambda _: f" -include-pch {header}", entry["command"])
    (build / "tidy" / "compile_commands.json").write_text(json.dumps(list(commands.values())))
    return sorted(commands)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clang-tidy", default="clang-tidy")
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument(
        "only", nargs="*", help="check only the files whose paths hold one of these"
    )
    arguments = parser.parse_args()
    build = arguments.build.resolve()
    clang = Path(shutil.which(arguments.clang_tidy) or "").resolve().with_name("clang++")
    files = [
        file
        for file in each_source_once(write_database(build, clang))
        if not arguments.only or any(part in file for part in arguments.only)
    ]

    def is_clean(file: str) -> bool:
        command = [arguments.clang_tidy, "--quiet", "-p", str(build / "tidy"), file]
        if "/Unity/" in file:
            command.append("--checks=-bugprone-suspicious-include")
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            print(result.stdout + result.stderr, end="", flush=True)
        return result.returncode == 0

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        clean = sum(pool.map(is_clean, files))
    print(f"clang-tidy: {clean} of {len(files)} files are clean")
    return 0 if files and clean == len(files) else 1


if __name__ == "__main__":
    sys.exit(main())
