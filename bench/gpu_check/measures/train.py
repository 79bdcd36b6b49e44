"""`tierflow train` from a folder to a folder. Plain PyTorch judges both."""

import os
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM

from gpu_check.cases import DEVICE, SHRINK, TORCH_DEVICE, Figures, llama
from gpu_check.runner import DISK
from harness.case import GIB
from tierflow import cli
from tierflow.cli.shape import byte_tokenizer


def measure() -> Figures:
    text, tokenizer = "\n\n".join(topics.values()), byte_tokenizer()
    ids = torch.tensor([tokenizer(text[:256]).input_ids], device=TORCH_DEVICE)
    with tempfile.TemporaryDirectory(dir=DISK) as folder:
        model, data, tuned = (os.path.join(folder, name) for name in ("model", "a.txt", "tuned"))
        with torch.device(TORCH_DEVICE):
            llama(4e8, 1).model().save_pretrained(model)
        tokenizer.save_pretrained(model)
        Path(data).write_text(text)
        flags = f"--device {DEVICE} --device-memory {GIB // SHRINK} --steps 20 --lr 3e-4"
        paths = ["--model", model, "--data", data, "--output", tuned]
        if status := cli.main(["train", *paths, *flags.split(), "--seq-len", "256"]):
            sys.exit(status)
        before, after = (
            AutoModelForCausalLM.from_pretrained(one)
            .to(ids.device)(input_ids=ids, labels=ids)
            .loss.item()
            for one in (model, tuned)
        )
    yield "losses", {"before": before, "after": after}
    if not after < before:
        raise AssertionError("the loss did not fall")
