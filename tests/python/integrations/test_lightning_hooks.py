"""Lightning's hooks, plugins and tuner do under the strategy what they do without it."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.tuner import Tuner
from torch import nn

import tierflow
from models import assert_same_bits, weights
from trainers import assert_within_rounding, training_state

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


class Net(lightning.LightningModule):
    """Each seed stands for a process of its own, and gives other weights."""

    batch_size, lr = 2, 1e-2

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.base, self.head = nn.Linear(4, 4), nn.Linear(4, 1)

    def training_step(self, batch):
        return self.head(self.base(batch)).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr, eps=1e-4)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(32, 4), self.batch_size)


class EditsWeights(Net):
    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["head.bias"] = torch.full((1,), 5.0)
        checkpoint["state_dict"]["base.weight"][0] *= 2


class KeepsItsOwnHead(Net):
    strict_loading = False

    def on_load_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["head.weight"]


class SavesNoBase(Net):
    strict_loading = False

    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["base.weight"]


class HasNoBaseInItsState(Net):
    strict_loading = False

    def state_dict(self):
        return {key: one for key, one in super().state_dict().items() if "base" not in key}


class Renames(Net):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {f"x.{k}": one for k, one in checkpoint["state_dict"].items()}

    def load_state_dict(self, state, strict):
        return super().load_state_dict({key[2:]: one for key, one in state.items()}, strict)


class Copies(Net):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {k: one.clone() for k, one in checkpoint["state_dict"].items()}

    def on_load_checkpoint(self, checkpoint):
        assert all(one.isfinite().all() for one in checkpoint["state_dict"].values())


class EditsTheOptimizer(Net):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["optimizer_states"][0]["param_groups"][0]["weight_decay"] = 0.5

    def on_load_checkpoint(self, checkpoint):
        (state,) = checkpoint["optimizer_states"]
        state["param_groups"][0]["lr"] = 0.1
        state["state"][0]["exp_avg"].neg_()


class DropsTheOptimizer(Net):
    def on_load_checkpoint(self, checkpoint):
        checkpoint["optimizer_states"] = []


class HasTwoOptimizers(Net):
    automatic_optimization = False

    def training_step(self, batch):
        self.zero_grad()
        self.manual_backward(super().training_step(batch))
        for optimizer in self.optimizers():
            optimizer.step()

    def configure_optimizers(self):
        head = torch.optim.SGD(self.head.parameters(), 0.1, momentum=0.9)
        return torch.optim.AdamW(self.base.parameters(), eps=1e-4), head


def trainer_for(folder, is_ours, steps, **options):
    defaults = {
        "strategy": tierflow.lightning.Strategy(host_memory="8MiB") if is_ours else "auto",
        "enable_checkpointing": "callbacks" in options,
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return lightning.Trainer(
        accelerator="cpu", max_steps=steps, default_root_dir=folder, **defaults | options
    )


def saved(kind, folder, is_ours, **options):
    (trainer := trainer_for(folder, is_ours, 2, **options)).fit(kind(0))
    trainer.save_checkpoint(path := folder / f"{is_ours}.ckpt")
    trainer.strategy.checkpoint_io.teardown()
    return path


def resumed(net, path, is_ours, **options):
    (trainer := trainer_for(path.parent, is_ours, 6, **options)).fit(net, ckpt_path=path)
    return trainer


@pytest.mark.parametrize(
    "kind",
    [
        *(EditsWeights, KeepsItsOwnHead, SavesNoBase, HasNoBaseInItsState, Renames),
        *(EditsTheOptimizer, DropsTheOptimizer, HasTwoOptimizers),
    ],
)
def test_a_resume_ends_where_the_stock_one_ends(kind, tmp_path):
    stock, ours = (
        weights(resumed(kind(1), saved(kind, tmp_path, is_ours), is_ours).model)
        for is_ours in (False, True)
    )
    assert_within_rounding(ours, stock)
    if kind in (SavesNoBase, HasNoBaseInItsState):
        assert "base.weight" not in tierflow._core.Checkpoint(tmp_path / "True.ckpt").tensors()


@pytest.mark.parametrize("kind", [Renames, Copies])
def test_hooks_that_change_no_value_cost_no_bit_of_a_master(kind, tmp_path):
    bf16 = {"precision": "bf16-true"}
    (unbroken := trainer_for(tmp_path, True, 6, **bf16)).fit(kind(0))
    broken = resumed(kind(1), saved(kind, tmp_path, True, **bf16), True, **bf16)
    assert_same_bits(*(training_state(one.model, *one.optimizers) for one in (broken, unbroken)))


def test_strict_loading_decides_whether_a_new_buffer_is_refused(tmp_path):
    path, net = saved(Net, tmp_path, True), Net(1)
    net.register_buffer("new", torch.ones(1))
    with pytest.raises(RuntimeError, match=r"Missing key.*new"):
        resumed(net, path, True)
    net.strict_loading = False
    assert_same_bits(
        weights(resumed(net, path, True).model), weights(resumed(Net(2), path, True).model)
    )


class Elsewhere(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        super().save_checkpoint(checkpoint, f"{path}.elsewhere")

    def load_checkpoint(self, path, **options):
        return super().load_checkpoint(f"{path}.elsewhere", **options)


@pytest.mark.parametrize("plugin", [Elsewhere, AsyncCheckpointIO])
def test_a_plugin_writes_and_reads_an_ordinary_checkpoint(plugin, tmp_path):
    path = saved(Net, tmp_path, True, plugins=[plugin()])
    stock, ours = (resumed(Net(1), path, one, plugins=[plugin()]).model for one in (False, True))
    assert_within_rounding(weights(ours), weights(stock))
    assert [one.is_file() for one in tmp_path.iterdir()] == [True]


def test_the_tuner_finds_the_same_and_restores_the_module(tmp_path):
    found = []
    for is_ours in (False, True):
        net, trainer = Net(0), trainer_for(tmp_path, is_ours, 2)
        size = Tuner(trainer).scale_batch_size(net, max_trials=2)
        losses = Tuner(trainer).lr_find(net, num_training=15, max_lr=0.1).results["loss"]
        assert_same_bits(weights(net), weights(Net(0)))
        trainer.fit(net)
        found.append([size, losses, weights(net)])
    assert_within_rounding(*found)
    assert not list(tmp_path.iterdir())


def test_files_and_folders_replace_each_other(tmp_path):
    (trainer := trainer_for(tmp_path, True, 1)).fit(net := Net(0))
    path = tmp_path / "last.ckpt"
    for weights_only in (True, False, True):
        trainer.save_checkpoint(path, weights_only)
        assert (list(tmp_path.iterdir()), path.is_file()) == ([path], weights_only)
    assert_same_bits(weights(Net.load_from_checkpoint(path, seed=1)), weights(net))


def test_a_destination_that_cannot_work_is_refused_before_training(tmp_path):
    (tmp_path / "file").touch()
    for folder, cause in (("memory://run", "CheckpointIO"), (tmp_path / "file/run", "safely")):
        trainer = trainer_for(tmp_path, True, 1, callbacks=ModelCheckpoint(folder))
        with pytest.raises(tierflow.CheckpointError, match=cause):
            trainer.fit(Net(0))
        assert trainer.global_step == 0
