"""Tunes a chat model with `tierflow train` and with TRL's SFTTrainer, in full and with QLoRA.

Both get the same conversations, settings and order of examples, and learn the answers only. Both
results are then measured by the same plain code. Exits with 1 if their held-out losses differ by
more than 1%.
"""

import argparse
import contextlib
import io
import json
import random
import sys
import tempfile
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from tierflow import cli
from tierflow.cli import adapters
from tierflow.cli.train.data import reading
from tierflow.cli.train.data.batches import Sequences
from tierflow.cli.train.data.tokens import Encoder

Chat = list[dict[str, str]]

TOLERANCE = 0.01
SEQ_LEN = 128
RANK = 8
RATES = {"full": 5e-5, "qlora": 5e-4}
WEIGHT_DECAY = 0.01


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--methods", nargs="+", choices=RATES, default=list(RATES))
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--accumulate", type=int, default=2)
    parser.add_argument("--held-out", type=int, default=24, help="conversations")
    return parser.parse_args()


def conversations() -> list[Chat]:
    """Each asks for the rest of a sentence of Python's language reference."""
    text = " ".join(" ".join(topics.values()).split())
    sentences = sorted({one for one in text.split(". ") if one[:1].isupper() and len(one) < 150})
    random.Random(0).shuffle(sentences)
    return [
        [
            {"role": "system", "content": "Go on."},
            {"role": "user", "content": " ".join(words[:4])},
            {"role": "assistant", "content": " ".join(words[4:]) + "."},
        ]
        for words in map(str.split, sentences)
        if len(words) > 8
    ]


def load(name: str | Path, method: str) -> Any:
    more = {}
    if method == "qlora":
        more["quantization_config"] = adapters.quantization("nf4", torch.float32)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **more)
    for module in model.modules():
        # Or bitsandbytes repacks the weights for evaluation on some CPUs, and rounds to bf16.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


@torch.no_grad()
def answers_loss(model: Any, tokenizer: Any, chats: list[Chat]) -> float:
    total, count = 0.0, 0
    for chat in chats:
        asked = len(tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True).input_ids)
        ids = tokenizer.apply_chat_template(chat, return_tensors="pt").input_ids[0].to(model.device)
        logits = model.eval()(ids[None], logits_to_keep=len(ids) - asked + 1).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits, ids[asked:], reduction="sum").item()
        count += len(logits)
    return total / count


def with_tierflow(args: argparse.Namespace, method: str, data: Path) -> Any:
    output = data.with_name(method)
    flags = f"--dtype fp32 --seq-len {SEQ_LEN} --no-packing --epochs 1 --lr {RATES[method]}"
    flags += f" --batch-size {args.batch_size} --accumulate {args.accumulate} --warmup 0"
    flags += f" --schedule constant --weight-decay {WEIGHT_DECAY}"
    flags += f" --lora {RANK} --quantize nf4" * (method == "qlora")
    paths = ["--model", args.model, "--data", str(data), "--output", str(output)]
    with contextlib.redirect_stdout(io.StringIO()):
        if cli.main(["train", *paths, *flags.split()]):
            sys.exit(1)
    if method == "full":
        return load(output, method)
    return peft.PeftModel.from_pretrained(load(args.model, method), output)


def in_tierflows_order(chats: list[Chat], data: Path, tokenizer: Any) -> list[Chat]:
    unset = dict.fromkeys(("nvme", "eval_data", "eval_share", "format", "text_field"))
    flags = argparse.Namespace(**unset, data=[data], seed=0)
    sample = reading.read(flags, Encoder(tokenizer, len(tokenizer), SEQ_LEN, False), 1).training
    sequences = Sequences(sample, SEQ_LEN, seed=0, packs=False)
    by_ids = {tuple(tokenizer.apply_chat_template(one).input_ids): one for one in chats}
    return [by_ids[tuple(sequences[n][0])] for n in islice(sequences.order(), len(chats))]


def with_trl(args: argparse.Namespace, method: str, chats: list[Chat], folder: str) -> Any:
    model = load(args.model, method)
    if method == "qlora":
        # Made here, so that the adapters start as those of `tierflow train` do.
        lora = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
        lora.task_type = "CAUSAL_LM"
        torch.manual_seed(0)
        model = peft.get_peft_model(model, lora)
    config = trl.SFTConfig(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=args.batch_size,
        gradient_accumulation_steps=args.accumulate,
        learning_rate=RATES[method],
        lr_scheduler_type="constant",
        weight_decay=WEIGHT_DECAY,
        max_length=SEQ_LEN,
        train_sampling_strategy="sequential",
        bf16=False,
        activation_checkpointing=False,
        save_strategy="no",
        report_to="none",
        use_cpu=not torch.cuda.is_available(),
    )
    rows = [{"prompt": chat[:-1], "completion": chat[-1:]} for chat in chats]
    trainer = trl.SFTTrainer(model, config, train_dataset=Dataset.from_list(rows))
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.train()
    return trainer.model


def main() -> int:
    args = parse_arguments()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    every = conversations()
    held_out = every[: args.held_out]
    chats = every[args.held_out :][: args.steps * args.batch_size * args.accumulate]
    misses = 0
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "data.jsonl")
        data.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
        ordered = in_tierflows_order(chats, data, tokenizer)
        for method in args.methods:
            before = answers_loss(load(args.model, method), tokenizer, held_out)
            theirs = answers_loss(with_trl(args, method, ordered, folder), tokenizer, held_out)
            ours = answers_loss(with_tierflow(args, method, data), tokenizer, held_out)
            misses += abs(ours / theirs - 1) > TOLERANCE
            print(
                f"{method}: held-out loss {before:.4f} before; after, {theirs:.4f} with TRL and "
                f"{ours:.4f} with tierflow ({ours / theirs - 1:+.3%})",
                flush=True,
            )
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
