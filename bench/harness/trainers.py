"""Each library's way through a step."""

import copy
import dataclasses
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from harness.case import CLIP_NORM, MIB, Case

TRAINERS: dict[str, type["Compute"]] = {}  # By the class's name, which `Case.trainer` gives.


class Compute:
    """Forward and backward alone. Every trainer of a case gets the same weights and batch."""

    def __init_subclass__(cls) -> None:
        TRAINERS[cls.__name__] = cls

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device = case, device
        generator = torch.Generator().manual_seed(int(os.environ.get("RANK", 0)))
        shape = case.sequences, case.tokens
        self.ids = torch.randint(case.shape.vocab_size, shape, generator=generator).to(device)
        self.set_up()

    def build(self) -> Any:
        with self.device:
            return self.case.model()

    def set_up(self) -> None:
        self.model = self.build()

    def loss(self) -> torch.Tensor:
        loss: torch.Tensor = self.model(input_ids=self.ids, labels=self.ids).loss
        return loss

    def backward(self, loss: torch.Tensor) -> None:
        loss.backward()

    def passes(self) -> torch.Tensor:
        """Forward and backward for each micro-batch of a step. Returns the last loss."""
        for _ in range(self.case.micro_batches):
            self.backward(loss := self.loss())
        return loss.detach()

    def update(self) -> None:
        self.model.zero_grad()

    def drain(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def stats(self) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        vars(self).clear()
        gc.collect()
        torch.cuda.empty_cache()


TRAINERS["Compute"] = Compute


class Fused(Compute):
    """PyTorch's fused AdamW on weights of the case's type."""

    optimizer: torch.optim.Optimizer

    def set_up(self) -> None:
        self.model = self.build()
        self.optimizer = self.make_optimizer()

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.model.parameters(), fused=True, **self.case.adamw)

    def update(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), CLIP_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()


class Masters(Fused):
    """The same on fp32 weights, under autocast."""

    def build(self) -> Any:
        return super().build().float()

    def loss(self) -> torch.Tensor:
        with torch.autocast(self.device.type, self.case.dtype):
            return super().loss()


class Fsdp2(Fused):
    def build(self) -> Any:
        from torch.distributed import fsdp

        on_gpu = self.device.type == "cuda"
        alone: Any = {"store": dist.HashStore(), "rank": 0, "world_size": 1}  # type: ignore[attr-defined]
        backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
        dist.init_process_group(backend, **({} if "RANK" in os.environ else alone))
        model = super().build().float()
        for module in (*model.model.layers, model):
            fsdp.fully_shard(
                module,
                mp_policy=fsdp.MixedPrecisionPolicy(self.case.dtype, torch.float32),
                offload_policy=fsdp.CPUOffloadPolicy(pin_memory=on_gpu),
            )
        return model

    def close(self) -> None:
        super().close()
        dist.destroy_process_group()


class Tierflow(Fused):
    def set_up(self) -> None:
        import tierflow  # Here, so that it is not in the others' RSS.

        self.library = tierflow
        self.settings: dict[str, Any] = {"device": str(self.device), **self.case.settings}
        super().set_up()

    def build(self) -> Any:
        with self.library.init(**self.settings):
            return self.case.model()

    def make_optimizer(self) -> torch.optim.Optimizer:
        return self.library.AdamW(self.model.parameters(), **self.case.adamw)

    def drain(self) -> None:
        self.library.synchronize(self.model)
        super().drain()

    def stats(self) -> dict[str, Any]:
        return dataclasses.asdict(self.library.stats(self.model))

    def close(self) -> None:
        self.library.close(self.model)
        super().close()


class Turns(Tierflow):
    """The same, with `tierflow.accumulate` in the place of the plain loop."""

    def passes(self) -> torch.Tensor:
        batches = [self.ids] * self.case.micro_batches
        losses: list[torch.Tensor] = self.library.accumulate(
            self.model, batches, lambda _: self.loss()
        )
        return losses[-1]


class DeepSpeed(Compute):
    def set_up(self) -> None:
        os.environ["DS_ACCELERATOR"] = self.device.type
        import deepspeed

        zero = copy.deepcopy(self.case.settings)
        for part in (zero.get("offload_optimizer", {}), zero.get("offload_param", {})):
            part |= {"nvme_path": os.getcwd(), "pin_memory": self.device.type == "cuda"}
        config = {
            "train_micro_batch_size_per_gpu": self.case.sequences,
            "gradient_accumulation_steps": self.case.micro_batches,
            "bf16": {"enabled": True},
            "gradient_clipping": CLIP_NORM,
            "optimizer": {"type": "AdamW", "params": self.case.adamw},
            "zero_optimization": zero,
            "aio": {"block_size": MIB, "queue_depth": 16, "intra_op_parallelism": 2},
        }
        deepspeed.init_distributed("nccl" if self.device.type == "cuda" else "gloo")
        model = self.build()
        self.model, *_ = deepspeed.initialize(
            model=model, model_parameters=model.parameters(), config=config
        )

    def backward(self, loss: torch.Tensor) -> None:
        self.model.backward(loss)
        if not self.model.is_gradient_accumulation_boundary():
            self.model.step()  # It only counts the micro-batch.

    def update(self) -> None:
        self.model.step()


@contextmanager
def training(case: Case, device: str = "cpu") -> Iterator[Compute]:
    trainer = TRAINERS[case.trainer](case, torch.device(device))
    yield trainer
    trainer.close()
