"""The stock recipe over a quantised base: TRL, `generate`, resuming, merging and export."""

import pytest
import torch
import transformers as hf

import tierflow
from models import assert_same_bits, assert_within_budgets, build, loss_of, tensors_in, weights
from quantised_models import BUDGETS, load, real_bytes, save_llama, with_adapters
from trainers import arguments, assert_within_rounding, logged, run_example, tokenizer

pytestmark = pytest.mark.usefixtures("fresh_accelerate")

ROWS = [{"prompt": f"{n}+1=", "chosen": f"{n + 1}", "rejected": f"{n}"} for n in range(8)]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("base"), num_hidden_layers=2)


@pytest.fixture
def little(tmp_path):
    return {"device": "sim", "nvme": tmp_path, **BUDGETS}


def reward(completions, **_):
    return [float(sum(map(ord, one)) % 7) for one in completions]


def trainer_for(method, base, folder, settings, **changes):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    kind, config = getattr(trl, f"{method}Trainer"), getattr(trl, f"{method}Config")
    rows, options = ROWS, {}
    if method == "SFT":
        rows = [{"text": row["prompt"] + row["chosen"]} for row in ROWS]
    elif method == "GRPO":
        changes |= {"num_generations": 2, "max_completion_length": 3, "beta": 0.1}
        options["reward_funcs"] = reward
    if settings is not None:
        kind = type("Offloading", (tierflow.hf.Trainer, kind), {})
    return kind(
        with_adapters(load(base, "nf4", settings), recompute=True),
        args=arguments(folder, config, max_steps=3, **changes),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer(),
        **options,
    )


@pytest.mark.parametrize("method", ["SFT", "DPO", "GRPO"])
def test_trl_follows_its_plain_run(method, base, little, tmp_path):
    results = []
    for settings in (None, little):
        trainer = trainer_for(method, base, tmp_path, settings, save_strategy="no")
        trainer.train()
        results.append([logged(trainer, "loss", "grad_norm"), weights(trainer.model)])
    assert_within_rounding(*results)
    assert max(logged(trainer, "grad_norm")) > 0
    assert real_bytes(trainer.model) == 0
    assert_within_budgets(trainer.model)


def test_resuming_gives_the_same_bits_from_a_checkpoint_without_the_base(base, little, tmp_path):
    results = []
    for start in (None, str(tmp_path / "checkpoint-2")):
        options = {"bf16": True, "gradient_accumulation_steps": 2}
        trainer = trainer_for("SFT", base, tmp_path, little, **options)
        trainer.train(start)
        results.append([logged(trainer, "loss"), weights(trainer.model)])
    assert_same_bits(*results)
    saved = tensors_in(next((tmp_path / "checkpoint-2").glob("tierflow*")))
    assert not [key for key in saved if key.endswith("weight") and "lora" not in key]


def test_widening_a_frozen_weight_does_not_count_as_a_change(base, little, tmp_path):
    model = tierflow.offload(with_adapters(load(base, "nf4", little, dtype=torch.bfloat16)))
    norm = model.base_model.model.model.norm.weight
    assert norm.dtype == torch.float32
    head = model.base_model.model.lm_head.weight
    head.data = head.data.bfloat16()
    tierflow.save(tmp_path / "saved", model, frozen=False)
    frozen = [key for key in tensors_in(tmp_path / "saved") if "lora" not in key and "/" not in key]
    assert frozen == ["base_model.model.lm_head.weight"]


@pytest.mark.parametrize("kind", ["nf4", "int8", "torchao int8"])
def test_generating_saving_and_merging_follow_the_plain_model(kind, base, little, tmp_path):
    results = []
    for number, settings in enumerate((None, little)):
        model = with_adapters(load(base, kind, settings), use_dora=kind == "nf4").eval()
        if settings:
            tierflow.offload(model)
        ids = model.generate(input_ids=torch.tensor([[3, 4]]), max_new_tokens=3, do_sample=False)
        model.save_pretrained(tmp_path / f"adapter{number}")
        merged = model.merge_and_unload()
        merged.save_pretrained(tmp_path / f"merged{number}")
        files = [tensors_in(tmp_path / f"{name}{number}") for name in ("adapter", "merged")]
        results.append([ids, files, loss_of(merged, 0)])
    assert_same_bits(*results)
    assert real_bytes(merged) == 0
    if kind != "torchao int8":
        assert real_bytes(merged.dequantize(torch.float32)) == 0


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("nf4", {"modules_to_save": ["lm_head"]}),
        ("nf4", {"use_dora": True}),
        ("int8", {}),
        ("torchao int8", {}),
        (None, {"target_modules": ["embed_tokens", "v_proj"]}),
    ],
)
def test_a_merged_export_computes_what_the_model_does(kind, options, little, tmp_path):
    base = save_llama(tmp_path / "base", num_hidden_layers=1, tie_word_embeddings=True)
    model = tierflow.offload(with_adapters(load(base, kind, little), **options))
    ids = torch.arange(9)[None]
    wanted = model(ids).logits
    tierflow.export(model, tmp_path / "out", merge=True)
    torch.testing.assert_close(load(tmp_path / "out")(ids).logits, wanted, rtol=1e-4, atol=1e-5)
    assert_same_bits(model(ids).logits, wanted)
    assert not torch.allclose(load(base)(ids).logits, wanted, atol=1e-2)


def test_a_merged_export_of_gpt2_from_a_quantised_checkpoint(little, tmp_path):
    build("gpt2").save_pretrained(tmp_path / "base")
    load(tmp_path / "base", "nf4").save_pretrained(tmp_path / "packed")
    model = with_adapters(load(tmp_path / "packed", None, little), target_modules=["c_fc"]).eval()
    tierflow.export(tierflow.offload(model), tmp_path / "out", dtype="bf16", merge=True)
    loaded, ids = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), torch.arange(9)[None]
    assert loaded.dtype == torch.bfloat16 and not hasattr(loaded.config, "quantization_config")
    torch.testing.assert_close(loaded.float()(ids).logits, model(ids).logits, rtol=0, atol=0.02)


def test_the_example(tmp_path):
    pytest.importorskip("bitsandbytes"), pytest.importorskip("trl")
    assert_within_budgets(run_example("with_qlora.py", tmp_path))
    assert (tmp_path / "out/merged/model.safetensors").exists()
