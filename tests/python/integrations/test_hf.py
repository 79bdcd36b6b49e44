"""The stock `Trainer` and `tierflow.hf.Trainer` follow a plain run, and resume exactly."""

import json
import subprocess
import sys
import weakref

import pytest
import torch
import transformers as hf
from torch import nn

import tierflow
from models import assert_same_bits, build, tensors_in, weights
from trainers import (
    EXAMPLES,
    arguments,
    assert_streamed_within_budgets,
    assert_within_rounding,
    logged,
    run_example,
    samples,
    save_base,
    streaming,
    training_state,
)

pytestmark = pytest.mark.usefixtures("fresh_accelerate")

DATA = {"train_dataset": samples(), "eval_dataset": samples(4, seed=1)}
BEST = {
    "eval_strategy": "steps",
    "eval_steps": 2,
    "load_best_model_at_end": True,
    "metric_for_best_model": "step",
    "greater_is_better": False,
    "gradient_accumulation_steps": 2,
}


def stock(model, args, settings, **options):
    tierflow.offload(model, **settings)
    adam = {"lr": args.learning_rate, "betas": (0.9, args.adam_beta2), "eps": args.adam_epsilon}
    return hf.Trainer(
        model, args, optimizer_cls_and_kwargs=(tierflow.AdamW, adam), **DATA, **options
    )


def stock_with_its_own_optimizer(model, args, settings):
    return hf.Trainer(tierflow.offload(model, **settings), args, **DATA)


def ours(model, args, settings, **options):
    return tierflow.hf.Trainer(model, args, offload=tierflow.Config(**settings), **DATA, **options)


def plain(model, args, _settings=None, **options):
    return hf.Trainer(model, args, **DATA, **options)


def without_dropout(model):
    """Micro-batches that take turns draw other masks than those of a plain run."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model


def run_to_the_best(make, folder):
    steps = iter(range(9))
    trainer = make(
        without_dropout(build("gpt2")),
        arguments(folder, **BEST),
        streaming(folder),
        compute_metrics=lambda _: {"step": next(steps)},
    )
    trainer.train()
    assert trainer.state.best_global_step == 2
    trainer.save_model()
    return trainer.model, [
        logged(trainer, "loss", "grad_norm", "eval_loss"),
        weights(trainer.model),
        tensors_in(folder),
        tensors_in(folder / "checkpoint-4"),
    ]


@pytest.fixture(scope="module")
def plain_run(tmp_path_factory):
    return run_to_the_best(plain, tmp_path_factory.mktemp("plain"))[1]


@pytest.mark.parametrize("make", [stock, ours])
def test_follows_a_plain_run_and_loads_the_best_model(make, plain_run, tmp_path):
    model, results = run_to_the_best(make, tmp_path)
    assert_within_rounding(results, plain_run)
    assert_same_bits(results[2], tensors_in(tmp_path / "checkpoint-2"))
    assert_streamed_within_budgets(model)


@pytest.mark.parametrize("make", [stock, ours])
def test_resumes_bit_for_bit_in_bf16(make, tmp_path):
    results = []
    for seed, device, start in ((0, "sim", None), (1, "cpu", tmp_path / "checkpoint-2")):
        settings = streaming(tmp_path, device) | {"dtype": "bf16"}
        trainer = make(build("gpt2", seed), arguments(tmp_path, bf16=True), settings)
        trainer.train(start and str(start))
        results.append([logged(trainer, "loss"), training_state(trainer.model, trainer.optimizer)])
    assert_same_bits(*results)


def test_checkpoints_pass_from_the_stock_trainer_to_ours_and_not_silently_back(tmp_path):
    first = plain(build("llama"), arguments(tmp_path / "plain"))
    first.train()
    second = ours(build("llama", 1), arguments(tmp_path), streaming(tmp_path))
    second.train(str(tmp_path / "plain/checkpoint-2"))
    assert_within_rounding(weights(second.model), weights(first.model))

    assert not list(tmp_path.glob("checkpoint-4/optimizer.pt"))
    with pytest.raises(FileNotFoundError, match=r"optimizer\.pt"):
        first.train(str(tmp_path / "checkpoint-4"))
    (tmp_path / "plain/checkpoint-2/optimizer.pt").unlink()
    with pytest.raises(tierflow.CheckpointError, match="start a new run"):
        second.train(str(tmp_path / "plain/checkpoint-2"))


def given_with_a_scheduler(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return {"optimizers": (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5))}


@pytest.mark.filterwarnings("error:.*optimizer.step", "error:tierflow. the state of")
@pytest.mark.parametrize(
    ("changes", "options", "kind"),
    [
        ({"optim": "sgd", "optim_args": "momentum=0.8"}, lambda _: {}, tierflow.SGD),
        ({}, given_with_a_scheduler, tierflow.SGD),
        ({}, lambda _: {"optimizer_cls_and_kwargs": (tierflow.AdamW, {})}, tierflow.AdamW),
    ],
)
def test_the_optimizer_of_the_script_becomes_ours(changes, options, kind, tmp_path):
    trainers = []
    for make in (ours, plain):
        model = build("llama")
        given = options(model)
        if make is plain:
            given.pop("optimizer_cls_and_kwargs", None)
        args = arguments(tmp_path, max_steps=2, save_strategy="no", **changes)
        trainers.append(make(model, args, streaming(tmp_path), **given))
        trainers[-1].train()
    assert type(trainers[0].optimizer.optimizer) is kind
    assert_within_rounding(*(weights(trainer.model) for trainer in trainers))


@pytest.mark.parametrize("make", [ours, stock_with_its_own_optimizer])
@pytest.mark.filterwarnings("error:tierflow")
def test_adafactor_follows_a_plain_run_and_resumes_exactly(make, tmp_path):
    def run(make, folder, resume=None, seed=0):
        args = arguments(tmp_path / folder, optim="adafactor", gradient_accumulation_steps=2)
        trainer = make(build("llama", seed), args, streaming(tmp_path))
        trainer.train(resume_from_checkpoint=resume)
        return weights(trainer.model)

    unbroken = run(make, "unbroken")
    torch.testing.assert_close(unbroken, run(plain, "plain"), rtol=1e-4, atol=1e-5)
    assert_same_bits(run(make, "resumed", str(tmp_path / "unbroken/checkpoint-2"), 1), unbroken)


@pytest.mark.parametrize(
    ("make", "name", "kind", "moment_bytes"),
    [
        (ours, "paged_adamw_8bit", tierflow.AdamW, 2),
        (ours, "paged_lion_32bit", tierflow.Lion, 4),
        (stock_with_its_own_optimizer, "lion_8bit", tierflow.Lion, 1),
    ],
)
def test_the_8_bit_and_paged_names_become_ours(make, name, kind, moment_bytes, tmp_path):
    args = arguments(tmp_path, max_steps=2, save_strategy="no", optim=name)
    trainer = make(build("llama"), args, {"device": "cpu"})
    trainer.train()
    assert type(optimizer := trainer.optimizer.optimizer) is kind
    assert optimizer.defaults["betas"] == (0.9, args.adam_beta2)
    stats = tierflow.stats(trainer.model)
    held = stats.held_bytes["host"]["moment1"] + stats.held_bytes["host"]["moment2"]
    assert held // trainer.model.num_parameters() == moment_bytes
    assert any(f"{name} runs as tierflow.{kind.__name__}" in note for note in stats.notes)


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = build("llama")

    def forward(self, input_ids, labels):
        return {"loss": self.inner(input_ids, labels=labels).loss}


@pytest.mark.parametrize("make", [stock, ours])
def test_a_model_from_outside_transformers_is_saved(make, tmp_path):
    trainer = make(Custom(), arguments(tmp_path, max_steps=1), streaming(tmp_path))
    trainer.train()
    assert_same_bits(tensors_in(tmp_path / "checkpoint-1"), weights(trainer.model))


def test_experts_are_saved_in_their_original_form_without_a_copy_in_ram(tmp_path, monkeypatch):
    build("mixtral").save_pretrained(tmp_path / "plain")
    write = hf.modeling_utils.safe_save_file

    def watch(tensors, *args, **options):
        assert not any(one.untyped_storage().resizable() for one in tensors.values())
        write(tensors, *args, **options)

    monkeypatch.setattr(hf.modeling_utils, "safe_save_file", watch)
    ours(build("mixtral"), arguments(tmp_path), streaming(tmp_path)).save_model()
    assert_same_bits(tensors_in(tmp_path), tensors_in(tmp_path / "plain"))


@pytest.mark.parametrize("make_model", [Custom, lambda: build("gpt2")])
def test_a_rank_that_writes_nothing_reads_what_the_writer_does(make_model, tmp_path, monkeypatch):
    trainer, reads = ours(make_model(), arguments(tmp_path), {}), []
    copy = tierflow._checkpoint.scratch.real_copy
    monkeypatch.setattr(
        tierflow._checkpoint.scratch,
        "real_copy",
        lambda one, device: reads[-1].append(one._source.record.name) or copy(one, device),
    )
    for writes in (False, True):
        reads.append([])
        monkeypatch.setattr(hf.TrainingArguments, "should_save", writes)
        trainer.save_model()
        assert bool(list(tmp_path.iterdir())) == writes
    assert reads[0] == reads[1]
    assert len(reads[0]) == len(weights(trainer.model))


def test_model_init_holds_one_model_at_a_time(tmp_path):
    made = []

    def model_init():
        assert not any(ref() for ref in made)
        model = build("llama")
        made.append(weakref.ref(model))
        return model

    args = arguments(tmp_path, max_steps=1, save_strategy="no")
    trainer = ours(None, args, streaming(tmp_path), model_init=model_init)
    trainer.train()
    assert len(made) == 2
    assert_streamed_within_budgets(trainer.model, "weight")


@pytest.mark.parametrize(
    ("name", "value", "way_out"),
    [
        ("deepspeed", "ds.json", "from_deepspeed"),
        ("fsdp", True, "fsdp="),
        ("_n_gpu", 2, "torchrun"),
    ],
)
def test_other_parallelism_is_refused(name, value, way_out, tmp_path):
    args, model = arguments(tmp_path), build("llama")
    setattr(args, name, value)
    with pytest.raises(tierflow.Error, match=way_out):
        tierflow.hf.Trainer(model, args)
    assert {type(one) for one in model.parameters()} == {nn.Parameter}


def test_a_deepspeed_file_must_agree_with_the_arguments(tmp_path):
    def trainer_for(**file):
        config = tierflow.Config.from_deepspeed(file)
        return tierflow.hf.Trainer(build("llama"), arguments(tmp_path), offload=config)

    adam = {"type": "AdamW", "params": {"lr": "auto", "betas": [0.9, 0.9]}}
    trainer = trainer_for(optimizer=adam, gradient_clipping=0.5, bf16={"enabled": True})
    assert trainer.model.dtype == torch.bfloat16
    for file, named in (
        ({"optimizer": {"type": "AdamW", "params": {"lr": 0.5}}}, "apply optimizer.params.lr;"),
        ({"optimizer": {"type": "SGD"}}, "apply optimizer.type;"),
        ({"scheduler": {"type": "WarmupLR"}}, "apply scheduler.type;"),
        ({"train_batch_size": 64}, "apply train_batch_size;"),
        ({"fp16": {"enabled": True}}, "pass fp16=True"),
    ):
        with pytest.raises(tierflow.ConfigError, match=named):
            trainer_for(**file)


def test_import_needs_torch_alone():
    script = "import sys, tierflow; print(*{name.partition('.')[0] for name in sys.modules})"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    extras = {"transformers", "accelerate", "lightning", "peft", "safetensors", "hjson"}
    assert set(result.stdout.split()) & {"tierflow", *extras} == {"tierflow"}


def test_the_example(tmp_path):
    model = run_example("with_trainer.py", tmp_path)
    assert_streamed_within_budgets(model)
    assert_same_bits(tensors_in(tmp_path / "out"), weights(model))


def test_the_notebook(tmp_path):
    names = {"MODEL": save_base(tmp_path / "base"), "FOLDER": str(tmp_path)}
    names |= {"HOST_MEMORY": "544KiB", "STEPS": 2}
    for cell in json.loads((EXAMPLES / "colab.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code" and cell["id"] not in ("install", "settings"):
            exec("".join(cell["source"]), names)
    assert names["after"] < names["before"]
    assert_streamed_within_budgets(names["model"])
    assert_same_bits(tensors_in(tmp_path), weights(names["model"]))
