"""`tierflow.hf.Trainer` runs a step's micro-batches in turns. Its figures keep their meaning."""

import pytest
import transformers as hf

import tierflow
from models import assert_same_bits, build, weights
from trainers import (
    arguments,
    assert_within_rounding,
    logged,
    samples,
    save_base,
    training_state,
)

pytestmark = pytest.mark.usefixtures("fresh_accelerate")

# Seven batches make an epoch, so its second step is a short one.
STEPS = {"gradient_accumulation_steps": 4, "per_device_train_batch_size": 1, "max_steps": 3}
TIMES = ("runtime", "per_second", "step_time")


def streaming(**changes):
    settings = {"device": "sim", "sim": {"max_delay_seconds": 0}, "device_memory": "512KiB"}
    return tierflow.Config(**settings | changes)


def ours(model, args, kind=tierflow.hf.Trainer, settings=None, **options):
    return kind(model, args, offload=settings or streaming(), train_dataset=samples(7), **options)


def figures(trainer):
    entries = trainer.state.log_history
    return [{key: one[key] for key in one if not key.endswith(TIMES)} for one in entries]


def together(trainer):
    return tierflow.stats(trainer.model).micro_batches_together


def test_follows_a_plain_run(tmp_path):
    args = arguments(tmp_path, **STEPS, save_strategy="no", include_num_input_tokens_seen="all")
    plain = hf.Trainer(build("llama"), args, train_dataset=samples(7))
    plain.train()
    (trainer := ours(build("llama"), args)).train()
    assert together(trainer) == 4
    assert_within_rounding(figures(trainer), figures(plain))
    assert_within_rounding(weights(trainer.model), weights(plain.model))


def test_resumes_with_dropout_bit_for_bit_in_another_order(tmp_path):
    results, groups = [], []
    for budget, start in (("512KiB", None), ("64MiB", str(tmp_path / "checkpoint-2"))):
        config = build("llama").config
        config.num_hidden_layers, config.attention_dropout = 8, 0.2
        (model := hf.LlamaForCausalLM(config)).gradient_checkpointing_enable()
        args = arguments(tmp_path, **STEPS, bf16=True)
        trainer = ours(model, args, settings=streaming(dtype="bf16", device_memory=budget))
        trainer.train(start)
        groups.append(together(trainer))
        results.append([logged(trainer, "loss"), training_state(trainer.model, trainer.optimizer)])
    assert groups[0] > groups[1] == 1
    assert_same_bits(*results)


class Counting(hf.TrainerCallback):
    def on_substep_end(self, *_args, **_kwargs):
        pass


class OwnStep(tierflow.hf.Trainer):
    def training_step(self, model, inputs, *args, **kwargs):
        return super().training_step(model, inputs, *args, **kwargs)


class Annealed(tierflow.hf.Trainer):
    weight = 1.0

    def compute_loss(self, *args, **kwargs):
        self.weight *= 0.9
        return super().compute_loss(*args, **kwargs) * self.weight


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"callbacks": [Counting()]}, "Counting has on_substep_end"),
        ({"kind": OwnStep}, "training_step is overridden"),
        ({"kind": Annealed}, "trainer.weight"),
    ],
)
def test_code_that_could_tell_keeps_the_plain_order(options, cause, tmp_path):
    args = arguments(tmp_path, **STEPS | {"max_steps": 1}, save_strategy="no")
    (trainer := ours(build("llama"), args, **options)).train()
    assert together(trainer) == 1
    assert any(cause in note for note in tierflow.stats(trainer.model).notes)


@pytest.mark.parametrize(("method", "adapters"), [("sft", False), ("dpo", False), ("dpo", True)])
def test_trl_logs_what_it_does_in_a_plain_run(method, adapters, tmp_path):
    pytest.importorskip("trl")
    import peft

    from test_trl import METHODS, Dataset

    kind, config, rows = METHODS[method]
    base, results = save_base(tmp_path / "base"), []
    for own in ({}, {"offload": streaming()}):
        bases = (tierflow.hf.Trainer, kind) if own else (kind,)
        lora = peft.LoraConfig(target_modules="all-linear", r=4) if adapters else None
        args = arguments(tmp_path, config, **STEPS | {"max_steps": 2}, save_strategy="no")
        hf.set_seed(0)
        trainer = type("Trainer", bases, {})(
            base, args=args, train_dataset=Dataset.from_list(rows), peft_config=lora, **own
        )
        trainer.train()
        results.append([figures(trainer), weights(trainer.model)])
    assert together(trainer) == 4, tierflow.stats(trainer.model).notes
    assert_within_rounding(*results)
