"""QLoRA with TRL: a 4-bit base that streams from disk, and a merged 16-bit export."""

import os
from pydoc_data.topics import topics

import torch
import trl
from datasets import Dataset
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import tierflow
import tierflow.hf


class SFTTrainer(tierflow.hf.Trainer, trl.SFTTrainer):
    pass


def main(
    name: str = "HuggingFaceTB/SmolLM2-135M",
    folder: str = "out/qlora",
    steps: int = 20,
    host_memory: str = "384MiB",
) -> torch.nn.Module:
    os.makedirs(folder, exist_ok=True)
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    base = tierflow.from_pretrained(
        AutoModelForCausalLM,
        name,
        model_kwargs={"quantization_config": nf4},
        host_memory=host_memory,
        nvme=folder,
    )
    base = prepare_model_for_kbit_training(base)
    model = get_peft_model(base, LoraConfig(r=8, task_type="CAUSAL_LM"))

    tokenizer = AutoTokenizer.from_pretrained(name)
    trainer = SFTTrainer(
        model,
        args=trl.SFTConfig(
            folder,
            max_steps=steps,
            max_length=64,
            per_device_train_batch_size=2,
            learning_rate=5e-4,
            bf16=torch.cuda.is_available(),
            report_to="none",
        ),
        train_dataset=Dataset.from_dict({"text": list(topics.values())}),
        processing_class=tokenizer,
    )
    trainer.train()

    model.save_pretrained(f"{folder}/adapter")
    tierflow.export(model, f"{folder}/merged", merge=True)
    tokenizer.save_pretrained(f"{folder}/merged")
    return model


if __name__ == "__main__":
    print(tierflow.stats(main()))
