"""TRL's SFT and DPO follow their plain runs, and resume exactly."""

import pytest

import tierflow
from models import assert_same_bits, held, weights
from trainers import (
    arguments,
    assert_streamed_within_budgets,
    assert_within_rounding,
    logged,
    run_example,
    save_base,
    streaming,
    training_state,
)

trl = pytest.importorskip("trl")
Dataset = pytest.importorskip("datasets").Dataset

pytestmark = pytest.mark.usefixtures("fresh_accelerate")

METHODS = {
    "sft": (trl.SFTTrainer, trl.SFTConfig, [{"text": f"{n} squared is {n * n}"} for n in range(8)]),
    "dpo": (
        trl.DPOTrainer,
        trl.DPOConfig,
        [{"prompt": f"{n}+1=", "chosen": f"{n + 1}", "rejected": f"{n}"} for n in range(8)],
    ),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"))


def trainer_for(method, base, folder, settings, **changes):
    """TRL loads the model, and for DPO its reference."""
    kind, config, rows = METHODS[method]
    options = {
        "args": arguments(folder, config, max_steps=3, **changes),
        "train_dataset": Dataset.from_list(rows),
    }
    if settings is None:
        return kind(base, **options)

    class Offloading(tierflow.hf.Trainer, kind):
        pass

    return Offloading(base, offload=tierflow.Config(**settings), **options)


@pytest.mark.parametrize("method", METHODS)
def test_follows_a_plain_run(method, base, tmp_path):
    results = []
    for settings in (None, streaming(tmp_path)):
        trainer = trainer_for(method, base, tmp_path, settings, save_strategy="no")
        trainer.train()
        results.append([logged(trainer, "loss", "grad_norm"), weights(trainer.model)])
    assert_within_rounding(*results)
    assert_streamed_within_budgets(trainer.model)
    if method == "dpo":
        with_reference = held(trainer.model)
        tierflow.close(trainer.ref_model)
        assert held(trainer.model) < with_reference


@pytest.mark.parametrize("method", METHODS)
def test_resumes_bit_for_bit_in_bf16(method, base, tmp_path):
    results = []
    for device, start in (("sim", None), ("cpu", str(tmp_path / "checkpoint-2"))):
        settings = streaming(tmp_path, device) | {"dtype": "bf16"}
        trainer = trainer_for(method, base, tmp_path, settings, bf16=True)
        trainer.train(start)
        results.append([logged(trainer, "loss"), training_state(trainer.model, trainer.optimizer)])
    assert_same_bits(*results)


@pytest.mark.parametrize("method", METHODS)
def test_the_example(method, tmp_path):
    assert_streamed_within_budgets(run_example(f"with_trl_{method}.py", tmp_path))
    assert (tmp_path / "out/model.safetensors").exists()
