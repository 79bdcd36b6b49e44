"""Adapters over a frozen base on disk follow a plain run, merge, and resume exactly."""

import peft
import pytest
import torch
import transformers as hf

import tierflow
from models import assert_same_bits, build, tensors_in, train, weights
from trainers import (
    arguments,
    assert_streamed_within_budgets,
    assert_within_rounding,
    run_example,
    samples,
    save_base,
    streaming,
    training_state,
)

pytestmark = pytest.mark.usefixtures("fresh_accelerate")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    build("llama").save_pretrained(folder)
    return folder


def adapted(base, settings, seed=0, **options):
    if settings:
        model = tierflow.from_pretrained(hf.AutoModelForCausalLM, base, **settings)
    else:
        model = hf.AutoModelForCausalLM.from_pretrained(base)
    torch.manual_seed(seed)
    config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], task_type="CAUSAL_LM", **options)
    model = peft.get_peft_model(model, config).train()
    return tierflow.offload(model) if settings else model


@pytest.mark.parametrize(
    ("options", "safe_merge"),
    [({}, False), ({"use_dora": True, "modules_to_save": ["lm_head"]}, True)],
)
def test_follows_a_plain_run_and_merges(options, safe_merge, base, tmp_path):
    results = []
    for settings, kind in ((None, torch.optim.AdamW), (streaming(tmp_path), tierflow.AdamW)):
        model, folder = adapted(base, settings, **options), tmp_path / kind.__module__
        losses = train(model, kind(model.parameters(), lr=1e-2, eps=1e-4), 3, clip=0.5)
        model.save_pretrained(folder)
        merged = model.merge_and_unload(safe_merge=safe_merge)
        results.append([losses, tensors_in(folder), weights(merged)])
    assert_within_rounding(*results)
    assert_streamed_within_budgets(merged, "weight")


def test_training_never_writes_the_base(base, tmp_path):
    model = adapted(base, streaming(tmp_path))
    optimizer = tierflow.AdamW(model.parameters())
    train(model, optimizer, 1)
    before = tierflow.stats(model).moved_bytes
    train(model, optimizer, 1)
    tierflow.synchronize(model)
    after = tierflow.stats(model).moved_bytes
    assert after["disk_read"]["weight"] > before["disk_read"]["weight"]
    assert after["disk_write"]["weight"] == before["disk_write"]["weight"]


@pytest.mark.parametrize("is_ours", [False, True])
def test_a_trainer_resumes_bit_for_bit_in_bf16(is_ours, base, tmp_path):
    results = []
    for seed, start in enumerate([None, str(tmp_path / "checkpoint-2")]):
        model = adapted(base, streaming(tmp_path) | {"dtype": "bf16"}, seed)
        options = {"args": arguments(tmp_path), "train_dataset": samples()}
        if is_ours:
            trainer = tierflow.hf.Trainer(model, **options)
        else:
            trainer = hf.Trainer(model, optimizer_cls_and_kwargs=(tierflow.AdamW, {}), **options)
        trainer.train(start)
        results.append(training_state(model, trainer.optimizer))
    assert_same_bits(*results)
    saved_bytes = sum(one.stat().st_size for one in tmp_path.glob("checkpoint-2/**/*.*"))
    assert saved_bytes < (base / "model.safetensors").stat().st_size / 2


def test_an_adapter_added_through_transformers_is_saved_alone(tmp_path):
    for name in ("plain", "ours"):
        model = build("llama")
        model.add_adapter(peft.LoraConfig(target_modules=["up_proj"]))
        if name == "ours":
            tierflow.offload(model, **streaming(tmp_path))
        model.save_pretrained(tmp_path / name)
    assert_same_bits(tensors_in(tmp_path / "ours"), tensors_in(tmp_path / "plain"))


def test_the_example(tmp_path):
    model = run_example("with_peft.py", tmp_path, host_memory="400KiB")
    assert_streamed_within_budgets(model, "weight")
    base = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    merged = peft.PeftModel.from_pretrained(base, tmp_path / "out/adapter").merge_and_unload()
    assert_within_rounding(tensors_in(tmp_path / "out/merged"), weights(merged))
    assert model.config.tie_word_embeddings


def test_a_merge_that_unties_the_embeddings_says_so_in_the_config(tmp_path):
    base = hf.AutoModelForCausalLM.from_pretrained(save_base(tmp_path))
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    with pytest.warns(UserWarning, match="tie_word_embeddings"):
        model = tierflow.offload(peft.get_peft_model(base, config), device="cpu")
    with pytest.warns(UserWarning, match="untied"):
        assert not model.merge_and_unload().config.tie_word_embeddings


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_a_resume_restores_the_frozen_weights_that_the_stock_trainer_restores(tmp_path):
    """New tokens' rows, and an adapter's frozen half, are random in each process."""
    base = save_base(tmp_path / "base")

    def run(kind, seed, start=None):
        torch.manual_seed(seed)
        model = hf.AutoModelForCausalLM.from_pretrained(base)
        model.resize_token_embeddings(104, mean_resizing=False)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2))
        for name, parameter in model.named_parameters():
            parameter.requires_grad &= "lora_A" not in name
        args = arguments(tmp_path / kind.__module__, logging_strategy="no")
        kind(model, args, train_dataset=samples()).train(resume_from_checkpoint=start)
        return weights(model)

    unbroken = run(tierflow.hf.Trainer, 1)
    assert_same_bits(
        run(tierflow.hf.Trainer, 2, str(tmp_path / "tierflow.hf/checkpoint-2")), unbroken
    )
    run(hf.Trainer, 1)
    stock = run(hf.Trainer, 2, str(tmp_path / "transformers.trainer/checkpoint-2"))
    assert_within_rounding(unbroken, stock)
    saved = tierflow._core.Checkpoint(
        tmp_path / "tierflow.hf/checkpoint-2/tierflow-model-and-optimizer"
    )
    assert not [key for key in saved.tensors() if "mlp" in key]
