"""Puts the wheel's native dist-c10d on the path. It stands apart so that torch is not imported."""

import os
import sys
from pathlib import Path


def main() -> None:
    program = Path(__file__).with_name("dist_c10d") / "bin" / "dist-c10d"
    if not program.exists():
        sys.exit("dist-c10d: not built. Install CLI11 and nlohmann/json, then dist_c10d again")
    os.execv(program, [str(program), *sys.argv[1:]])
