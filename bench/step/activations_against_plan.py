"""Checks the activation memory that `tierflow plan` gives against the peak of `tierflow train`.

Run it on a GPU, or under scripts/fake-cuda. Exits with 1 if an estimate is more than 15% off.
"""

import argparse
import contextlib
import gc
import importlib
import io
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tierflow import cli
from tierflow.cli import shape

TARGET = 0.15
SEQ_LEN = 128

_SIZES = {"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
_SIZES |= {"num_key_value_heads": 2, "intermediate_size": 448, "vocab_size": 1024}
SHAPES: dict[str, dict[str, Any]] = {
    "llama": _SIZES,
    "qwen3": _SIZES | {"head_dim": 64, "vocab_size": 4096, "tie_word_embeddings": True},
    "mixtral": _SIZES | {"num_local_experts": 4, "num_experts_per_tok": 2},
}
JOBS = ("--no-packing", "", "--lora 16")


def save_model(kind: str, sizes: dict[str, Any], folder: Path) -> None:
    ends = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    config = AutoConfig.for_model(kind, **sizes, **ends)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    shape.byte_tokenizer().save_pretrained(folder)


def compare(folder: Path, seq_len: int, job: str) -> tuple[int, int]:
    """The bytes that are planned for the model in `folder`, and the most that PyTorch allocates."""
    flags = ["--model", str(folder), "--seq-len", str(seq_len), "--batch-size", "2", *job.split()]
    flags += ["--device", "cuda", "--device-memory", "512MiB"]
    planned = json.loads(_run("plan", *flags, "--json"))["activations"]["peak_bytes"]

    attention: Any = contextlib.nullcontext()
    if "FAKE_CUDA_BUILD" in os.environ:
        attention = importlib.import_module("fake_gpu.attention").flash()
    with tempfile.TemporaryDirectory() as scratch, attention:
        data = Path(scratch, "data.jsonl")
        length = seq_len if "--no-packing" in job else seq_len // 2
        data.write_text(f"{json.dumps({'text': 'a' * (length - 1)})}\n" * 8)
        gc.collect()
        torch.cuda.init()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        _run("train", *flags, "--steps", "1", "--data", str(data), "--output", f"{scratch}/tuned")
    return planned, torch.cuda.max_memory_allocated() - before


def _run(*words: str) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        if cli.main(words):
            sys.exit(1)
    return output.getvalue()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    misses = 0
    for kind in parser.parse_args().shapes:
        with tempfile.TemporaryDirectory() as folder:
            save_model(kind, SHAPES[kind], Path(folder))
            for job in (f"{one} {more}" for one in JOBS for more in ("", "--recompute")):
                planned, peak = compare(Path(folder), SEQ_LEN, job)
                misses += abs(error := planned / peak - 1) > TARGET
                print(f"{kind} {job}: peak {peak / 2**20:.1f} MiB, plan {error:+.1%}", flush=True)
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
