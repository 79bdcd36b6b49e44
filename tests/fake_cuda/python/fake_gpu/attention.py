"""Attention that keeps what a card's fused kernels keep, for measuring memory."""

from contextlib import contextmanager
from functools import cache
from unittest import mock

import torch

from fake_gpu.pytorch import run_on_host

_KERNEL = "_scaled_dot_product_flash_attention_for_cpu"


@contextmanager
def flash():
    """Inside it, `scaled_dot_product_attention` runs the CPU's flash kernel, without dropout."""
    _register()
    with mock.patch("torch.nn.functional.scaled_dot_product_attention", _attend):
        yield


@cache
def _register():
    run_on_host(f"aten::{_KERNEL}")
    run_on_host(f"aten::{_KERNEL}_backward")


def _attend(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, **_):
    # As on a card, each call makes its own mask of numbers from one of truth values.
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
    kernel = getattr(torch.ops.aten, _KERNEL)
    return kernel(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]
