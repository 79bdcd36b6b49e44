"""Teaches a model sums by reward, with TRL's GRPO. Usage: with_trl_grpo.py [MODEL [FOLDER]]"""

import os
import sys
from typing import Any

import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM

import tierflow


class GRPOTrainer(tierflow.hf.Trainer, trl.GRPOTrainer):
    pass


def reward(completions: list[str], total: list[int], **_: Any) -> list[float]:
    """For the right sum, and a little for brevity."""
    pairs = zip(completions, total, strict=True)
    return [(str(right) in text.split()) - len(text.strip()) / 100 for text, right in pairs]


def main(
    name: str = "HuggingFaceTB/SmolLM2-135M",
    folder: str = "out/grpo",
    steps: int = 20,
    host_memory: str | None = None,
) -> torch.nn.Module:
    os.makedirs(folder, exist_ok=True)
    sums = [{"prompt": f"{a} + {b} =", "total": a + b} for a in range(50) for b in range(50)]
    model = tierflow.from_pretrained(
        AutoModelForCausalLM, name, host_memory=host_memory, nvme=folder
    )
    args = trl.GRPOConfig(
        folder,
        max_steps=steps,
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=8,
        bf16=torch.cuda.is_available(),
    )
    trainer = GRPOTrainer(
        model=model, reward_funcs=reward, args=args, train_dataset=Dataset.from_list(sums)
    )
    trainer.train()
    trainer.save_model()
    return model


if __name__ == "__main__":
    print(tierflow.stats(main(*sys.argv[1:3])))
