"""The three batch sizes, and the loader that follows from them."""

from collections.abc import Callable, Sized
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from tierflow._config.deepspeed_options import Options
from tierflow._core import UsageError

_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


@dataclass(frozen=True)
class Batches:
    samples: int  # In one update, over all ranks.
    micro_samples: int  # In one forward pass of one rank.
    accumulation_steps: int

    @staticmethod
    def of(options: Options, ranks: int) -> "Batches":
        """Any two give the third. One of the first two alone means no accumulation."""
        samples, micro_samples, steps = map(options.values.get, _KEYS)
        if samples:
            steps = steps or (samples // (micro_samples * ranks) if micro_samples else 1) or 1
            micro_samples = micro_samples or samples // (steps * ranks) or 1
        elif micro_samples:
            steps = steps or 1
            samples = micro_samples * steps * ranks
        elif key := next((key for key in _KEYS[1::-1] if key in options.auto), None):
            raise options._needs_value(key)
        else:
            raise options._error(f"give {_KEYS[0]} or {_KEYS[1]}")
        if samples != micro_samples * steps * ranks:
            raise options._error(
                f"{_KEYS[0]} ({samples}) must be the product of {_KEYS[1]} ({micro_samples}), "
                f"{_KEYS[2]} ({steps}) and the number of ranks ({ranks})"
            )
        return Batches(samples, micro_samples, steps)


class Loader(DataLoader[Any]):
    """One rank's micro-batches. The order changes only through `data_sampler.set_epoch`."""

    def __init__(
        self,
        dataset: Any,
        collate: Callable[[list[Any]], Any] | None,
        batches: Batches,
        drop_last: bool,
        rank: int,
        ranks: int,
    ) -> None:
        if isinstance(dataset, IterableDataset | DataLoader) or not isinstance(dataset, Sized):
            raise UsageError(
                "training_data must be a data set with a length and indices; iterate over "
                f"a {type(dataset).__name__} in your own loop"
            )
        data: Any = dataset
        self.data_sampler: DistributedSampler[Any] = DistributedSampler(data, ranks, rank)
        super().__init__(
            data,
            batches.micro_samples,
            sampler=self.data_sampler,
            collate_fn=collate,
            drop_last=drop_last,
        )
