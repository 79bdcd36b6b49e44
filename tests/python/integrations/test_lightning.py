"""The Lightning strategy follows a plain run, and resumes exactly."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import tierflow
from models import assert_same_bits, build, loss_of, weights
from trainers import (
    assert_streamed_within_budgets,
    assert_within_rounding,
    run_example,
    streaming,
    training_state,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning",
    "ignore:Checkpoint directory",
    "error:tierflow. the state of",
)


class Module(lightning.LightningModule):
    """Each batch is a seed."""

    def __init__(self, seed=0, is_late=False):
        super().__init__()
        self.seed, self.losses = seed, []
        self.model = None if is_late else build("gpt2", seed)

    def configure_model(self):
        self.model = self.model or build("gpt2", self.seed)

    def training_step(self, batch):
        loss = loss_of(self.model, 10 * self.current_epoch + batch)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch):
        self.log("loss", loss_of(self.model, batch), batch_size=1)
        self.log("age", float(self.global_step), batch_size=1)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-3, eps=1e-4)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def batches(count):
    return DataLoader(range(count), batch_size=None)


def trainer_for(folder, settings, **options):
    """Three epochs of one step, of which the first counts as the best."""
    defaults = {
        "accelerator": "cpu",
        "strategy": "auto" if settings is None else tierflow.lightning.Strategy(**settings),
        "callbacks": ModelCheckpoint(folder, "best", monitor="age", enable_version_counter=False),
        "max_epochs": 3,
        "accumulate_grad_batches": 2,
        "gradient_clip_val": 0.5,
        "num_sanity_val_steps": 0,
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return lightning.Trainer(**defaults | options)


def run_to_the_best(module, folder, settings):
    trainer = trainer_for(folder, settings)
    trainer.fit(module, batches(2), batches(1))
    last = weights(module)
    (best,) = trainer.validate(module, batches(1), ckpt_path="best", verbose=False)
    return [module.losses, last, best["loss"], weights(module)]


@pytest.fixture(scope="module")
def plain_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    return folder / "best.ckpt", run_to_the_best(Module(), folder, None)


@pytest.mark.parametrize("is_late", [False, True])
def test_follows_a_plain_run_and_loads_the_best_model(is_late, plain_run, tmp_path):
    module = Module(is_late=is_late)
    (tmp_path / "best.ckpt").write_text("of an earlier run")
    assert_within_rounding(run_to_the_best(module, tmp_path, streaming(tmp_path)), plain_run[1])
    assert_streamed_within_budgets(module)


def test_continues_a_plain_checkpoint_and_saves_plain_weights(plain_run, tmp_path):
    module, trainer = Module(seed=1), trainer_for(tmp_path, streaming(tmp_path))
    trainer.fit(module, batches(2), batches(1), ckpt_path=plain_run[0])
    trainer.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)
    loaded = Module.load_from_checkpoint(tmp_path / "weights.ckpt")
    assert_within_rounding(weights(loaded), plain_run[1][1])


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed"])
def test_resumes_bit_for_bit_in_bf16(precision, tmp_path):
    results = []
    for seed, device, start in ((0, "sim", None), (1, "cpu", tmp_path / "best.ckpt")):
        settings = streaming(tmp_path, device)
        if precision == "bf16-mixed":
            settings["dtype"] = "bf16"
        module, trainer = Module(seed), trainer_for(tmp_path, settings, precision=precision)
        trainer.fit(module, batches(2), batches(1), ckpt_path=start)
        results.append([module.losses[-4:], training_state(module, trainer.optimizers[0])])
    assert len(module.losses) == 4
    assert_same_bits(*results)


def test_settings_that_contradict_the_trainer_are_refused(tmp_path):
    trainer = trainer_for(tmp_path, {"dtype": "fp16"}, precision="bf16-true")
    with pytest.raises(tierflow.ConfigError, match="differs from precision='bf16-true'"):
        trainer.fit(Module(), batches(2))


def test_a_module_offloaded_before_the_ranks_start_is_refused(tmp_path):
    strategy = trainer_for(tmp_path, {}, devices=2).strategy
    strategy.connect(tierflow.offload(Module(), device="cpu"))
    with pytest.raises(tierflow.UsageError, match="configure_model"):
        strategy.setup_distributed()


def test_the_example(tmp_path):
    assert_streamed_within_budgets(run_example("with_lightning.py", tmp_path))
    assert list(tmp_path.glob("out/checkpoints/*.ckpt"))
