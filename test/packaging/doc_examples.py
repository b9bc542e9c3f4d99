"""Runs the examples in a Markdown page.

A fenced block whose first line is a comment with a file name is written to that file. In a
`console` block each `$` line is run, and the lines under it, if any, are its whole standard output.
"""

import os
import re
import signal
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"(?:#|//) (\w+\.\w+)\n")


def run(command, cwd, env=None, seconds=280):
    """The standard output of a shell command that must succeed."""
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command,
        shell=True,
        cwd=cwd,
        env=env,
        stdout=pipe,
        stderr=pipe,
        text=True,
        start_new_session=True,
    ) as shell:
        try:
            output, errors = shell.communicate(timeout=seconds)
        except BaseException:
            os.killpg(shell.pid, signal.SIGKILL)
            raise
    assert shell.returncode == 0, f"{command}\n{output}\n{errors}"
    return output


def run_examples(page, folder, env=None):
    """Returns how many outputs were compared."""
    compared = 0
    for language, text in BLOCK.findall(page.read_text()):
        if named := FILE_NAME.match(text):
            (folder / named[1]).write_text(text)
        elif language == "console":
            for step in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
                command, *expected = step.splitlines()
                output = run(command, folder, env)
                if expected:
                    # Ranks print in any order.
                    assert sorted(output.splitlines()) == sorted(expected), command
                    compared += 1
    return compared
