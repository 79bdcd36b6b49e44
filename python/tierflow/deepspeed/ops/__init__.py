"""The part of `deepspeed.ops` that training scripts name."""

from tierflow.deepspeed.ops import adam

__all__ = ["adam"]
