"""Runs each command of docs/recipes.md, with a tiny model in a folder of its model's name."""

import json
import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch
import transformers as hf

import tierflow
from models import tensors_in
from tierflow.cli import shape
from tierflow.cli.train.data.chats import CHATML
from trainers import EXAMPLES

PAGE = (EXAMPLES.parent / "docs/recipes.md").read_text().replace("\\\n", "")
RECIPES = {
    section.partition("\n")[0]: re.findall(r"^(?:tierflow|python) .*", section, re.M)
    for section in PAGE.split("\n## ")[1:]
}
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 257}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 2**17}

pytestmark = pytest.mark.usefixtures("fresh_accelerate")


def save_language_model(name):
    config = hf.AutoConfig.for_model("mixtral" if "Mixtral" in name else "llama", **SIZES)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(name)
    tokenizer = shape.byte_tokenizer()
    tokenizer.chat_template, tokenizer.pad_token = CHATML, tokenizer.eos_token
    tokenizer.save_pretrained(name)


def save_diffusion_model(name):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    small = {"block_out_channels": (8,), "norm_num_groups": 2, "layers_per_block": 1}
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    parts = {
        "unet": diffusers.UNet2DConditionModel(**small, **blocks, cross_attention_dim=8),
        "vae": diffusers.AutoencoderKL(**small, sample_size=8),
        "text_encoder": hf.CLIPTextModel(hf.CLIPTextConfig(**sizes, num_attention_heads=1)),
        "tokenizer": shape.byte_tokenizer(),
        "scheduler": diffusers.DDPMScheduler(),
    }
    parts["tokenizer"].model_max_length, parts["tokenizer"].pad_token = 8, "<|end|>"
    for folder, part in parts.items():
        part.save_pretrained(f"{name}/{folder}")


def run_train(command, line):
    if "--quantize" in line:
        pytest.importorskip("bitsandbytes")
    turns = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]
    Path("data.jsonl").write_text(f"{json.dumps({'messages': turns})}\n" * 2)
    line = re.sub(r"(--activation-memory) \S+", r"\1 1MiB", line.replace("/mnt/nvme", "."))
    status, printed = command(f"{line} --seq-len 64")
    assert status == 0, printed
    before, after = re.search(r"loss: (\S+) before, (\S+) after", printed).groups()
    assert float(after) < float(before)
    assert tensors_in(Path("tuned"))


def run_grpo(main, name):
    model = main(name, "tuned", steps=2, host_memory="4MiB")
    assert tierflow.stats(model).steps == 2
    before, after = (tensors_in(Path(folder))["lm_head.weight"] for folder in (name, "tuned"))
    assert not torch.equal(before, after)


def run_diffusion(main, name, images):
    Path(images).mkdir()
    pytest.importorskip("PIL.Image").radial_gradient("L").save(f"{images}/a.png")
    Path(images, "a.txt").write_text("a glow")
    unet, _ = main(name, images, "tuned", steps=1, decay=0.75, host_memory="8MiB")
    before, after = (type(unet).from_pretrained(one, subfolder="unet") for one in (name, "tuned"))
    change = tierflow.master(unet.conv_out.weight).cpu() - before.conv_out.weight
    assert change.abs().median() > 5e-6
    actual = after.conv_out.weight - before.conv_out.weight
    torch.testing.assert_close(actual, change / 4, rtol=0, atol=2e-8)


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_recipe(command, recipe):
    planning, running = RECIPES[recipe]
    words = shlex.split(running)
    name = words[words.index("--model") + 1 if words[0] == "tierflow" else 2]
    (save_diffusion_model if "diffusers" in running else save_language_model)(name)
    if "--lora" in planning:
        pytest.importorskip("peft")
    status, printed = command(planning.removeprefix("tierflow"))
    assert (status, "fits: yes" in printed) == (0, True), printed

    if words[0] == "tierflow":
        run_train(command, running.removeprefix("tierflow"))
        return
    pytest.importorskip("diffusers" if "diffusers" in running else "trl")
    main = runpy.run_path(str(EXAMPLES.parent / words[1]))["main"]
    run_diffusion(main, name, words[3]) if "diffusers" in running else run_grpo(main, name)
