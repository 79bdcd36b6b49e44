"""Each trainer on two ranks follows its own run under DistributedDataParallel, and resumes."""

import torch
import transformers as hf
from accelerate.state import AcceleratorState, GradientState
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader, DistributedSampler

import test_accelerate
import test_hf
import test_lightning
import test_peft
import test_trl
import tierflow
from models import VOCABULARY, assert_same_bits, build, loss_of, tensors_in, weights
from ranks import run_ranks
from trainers import (
    arguments,
    assert_streamed_within_budgets,
    assert_within_rounding,
    logged,
    samples,
    save_base,
    training_state,
)


def streaming(folder, stage=3, **more):
    """The window holds only part of a test model, so each pass needs the other rank."""
    return {"device": "cpu", "stage": stage, "host_memory": "1100KiB", "nvme": folder, **more}


def trainer_follows_a_plain_run(rank, folder):
    results = []
    for make in (test_hf.plain, test_hf.ours, test_hf.stock):
        own, steps = folder / make.__name__, iter(range(9))
        trainer = make(
            test_hf.without_dropout(build("gpt2")),
            arguments(own, **test_hf.BEST, ddp_find_unused_parameters=False),
            streaming(folder),
            compute_metrics=lambda _, steps=steps: {"step": next(steps)},
        )
        trainer.train()
        assert trainer.args.world_size == 2
        trainer.save_model()
        best = weights(trainer.model)
        trainer.accelerator.wait_for_everyone()
        log = logged(trainer, "loss", "grad_norm", "eval_loss")
        results.append([log, best, tensors_in(own), tensors_in(own / "checkpoint-4")])
        assert_within_rounding(results[-1], results[0])
    assert_streamed_within_budgets(trainer.model)


def trainer_resumes(rank, folder):
    results = []
    for stage, start in ((3, None), (2, str(folder / "checkpoint-2"))):
        settings = streaming(folder, stage, dtype="bf16")
        trainer = test_hf.ours(build("gpt2", stage), arguments(folder), settings)
        trainer.train(start)
        results.append([logged(trainer, "loss"), training_state(trainer.model, trainer.optimizer)])
        trainer.accelerator.wait_for_everyone()
    assert_same_bits(*results)


def trainer_generates_texts_of_different_lengths(rank, folder):
    class Ours(tierflow.hf.Trainer, hf.Seq2SeqTrainer):
        pass

    args = arguments(folder, hf.Seq2SeqTrainingArguments, predict_with_generate=True)
    plain = hf.Seq2SeqTrainer(build("t5"), args)
    ours = Ours(build("t5"), args, offload=tierflow.Config(**streaming(folder)))
    texts = [one.predict(samples(4), max_length=2 + 2 * rank).predictions for one in (plain, ours)]
    assert_same_bits(*texts)


def adapters_follow_a_plain_run(rank, folder):
    base, results = str(folder.parent / "base"), []
    for make, settings in ((test_hf.plain, None), (test_hf.ours, streaming(folder))):
        args = arguments(folder / make.__name__, max_steps=2, ddp_find_unused_parameters=False)
        trainer = make(test_peft.adapted(base, settings), args, settings)
        trainer.train()
        trainer.accelerator.wait_for_everyone()
        saved = tensors_in(folder / make.__name__ / "checkpoint-2")
        results.append([logged(trainer, "loss", "grad_norm"), saved])
    assert saved
    assert_within_rounding(*results)


def dpo_follows_a_plain_run(rank, folder):
    base, results = str(folder.parent / "base"), []
    for settings in (None, streaming(folder)):
        trainer = test_trl.trainer_for("dpo", base, folder, settings, save_strategy="no")
        trainer.train()
        results.append([logged(trainer, "loss", "grad_norm"), weights(trainer.model)])
    assert_within_rounding(*results)


class Loop(test_accelerate.Loop):
    def loss(self, batch):
        seed = 2 * batch + self.accelerator.process_index
        ids = torch.randint(VOCABULARY, (2, 12), generator=torch.manual_seed(seed))
        return self.model(input_ids=ids, labels=ids).loss


def accelerate_follows_a_plain_run(rank, folder):
    results = []
    for name, settings in (("plain", None), ("ours", streaming(folder))):
        loop = Loop(settings)
        losses = loop.accelerator.gather(loop.run(0, 2))
        loop.accelerator.save_model(loop.model, folder / name)
        if rank == 0 and settings:
            weights(loop.model)  # The other rank serves this from inside Accelerate's barrier.
        loop.accelerator.wait_for_everyone()
        results.append([losses, tensors_in(folder / name)])
    assert_within_rounding(*results)
    assert_streamed_within_budgets(loop.model)


def accelerate_resumes(rank, folder):
    first, second = (Loop(streaming(folder, stage, dtype="bf16"), stage) for stage in (3, 2))
    first.run(0, 1)
    first.accelerator.save_state(folder / "state")
    first.accelerator.wait_for_everyone()
    second.accelerator.load_state(folder / "state")
    assert_same_bits(
        *([one.run(1, 2), training_state(one.model, one.optimizer)] for one in (first, second))
    )


class Module(test_lightning.Module):
    def validation_step(self, batch):
        # One rank needs weights while the other is in Lightning's collective.
        loss = sum(loss_of(self.model, seed) for seed in range(1 + self.global_rank))
        self.log("loss", loss, batch_size=1, sync_dist=True)
        self.log("age", float(self.global_step), batch_size=1, sync_dist=True)


def fit(module, folder, strategy, start=None, **options):
    trainer = test_lightning.trainer_for(
        folder,
        None,
        strategy=strategy,
        devices=2,
        plugins=TorchElasticEnvironment(),
        max_epochs=2,
        **options,
    )
    # Lightning's own sampler has another order in the first epoch after it resumes.
    seeds = DataLoader(range(4), None, sampler=DistributedSampler(range(4), shuffle=False))
    trainer.fit(module, seeds, test_lightning.batches(2), ckpt_path=start)
    return trainer


def lightning_follows_a_plain_run(rank, folder):
    results = []
    ours = tierflow.lightning.Strategy(**streaming(folder))
    for name, strategy in (("plain", DDPStrategy()), ("ours", ours)):
        module = Module()
        trainer = fit(module, folder / name, strategy)
        trainer.save_checkpoint(folder / f"{name}.ckpt", weights_only=True)
        last = torch.load(folder / f"{name}.ckpt")["state_dict"]
        (best,) = trainer.validate(module, test_lightning.batches(2), "best", verbose=False)
        results.append([module.losses, dict(last), best["loss"], weights(module)])
    assert_within_rounding(*results)
    assert_streamed_within_budgets(module)


def lightning_resumes(rank, folder):
    results = []
    for stage, start in ((3, None), (2, folder / "best.ckpt")):
        module, strategy = Module(stage), tierflow.lightning.Strategy(**streaming(folder, stage))
        trainer = fit(module, folder, strategy, start, precision="bf16-true")
        results.append([module.losses[-2:], training_state(module, trainer.optimizers[0])])
    assert len(module.losses) == 2
    assert_same_bits(*results)


CHECKS = [
    trainer_follows_a_plain_run,
    trainer_resumes,
    trainer_generates_texts_of_different_lengths,
    adapters_follow_a_plain_run,
    dpo_follows_a_plain_run,
    accelerate_follows_a_plain_run,
    accelerate_resumes,
    lightning_follows_a_plain_run,
    lightning_resumes,
]


def each_check(rank, folder):
    for check in CHECKS:
        (folder / check.__name__).mkdir(exist_ok=True)
        check(rank, folder / check.__name__)
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()


def test_each_trainer_on_two_ranks(tmp_path):
    """In one test, since each start of the ranks imports the libraries again."""
    save_base(tmp_path / "base")
    run_ranks(2, each_check, tmp_path, timeout_seconds=60)
