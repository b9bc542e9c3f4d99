"""What the tests of the two demos share."""

import sys

import torch
from programs import ROOT

DEMO = [sys.executable, ROOT / "examples/demo.py"]
PROMPT = "Researchers at the university said the new telescope"


def greedy(model, prompt, count):
    tokens = torch.tensor([prompt])
    mask = torch.ones_like(tokens)
    end = model.config.eos_token_id
    output = model.generate(
        tokens, attention_mask=mask, max_new_tokens=count, do_sample=False, pad_token_id=end
    )
    return output[0, len(prompt) :].tolist()


def as_line(prompt):
    return " ".join(map(str, prompt)) + "\n"


def read_answer(lines):
    """The tokens up to the next "done", whether or not the lines are labelled."""
    tokens = []
    for line in lines:
        kind, *details = line.removeprefix("[0] ").split()
        if kind == "done":
            return tokens
        if kind != "ready":
            assert kind == "token", line
            tokens.append(int(details[0]))
    raise AssertionError("the server ended in the middle of an answer")
