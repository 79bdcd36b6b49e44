"""Runs PyTorch's own samples of ops, modules and optimizers on weights that come from disk.

Each case runs on a plain model and on an offloaded copy, and must leave the same result, weights,
gradients and buffers, or be refused with an error of tierflow's. This is a program of its own
because importing the samples changes PyTorch's global settings.
"""

import argparse
import copy
import faulthandler
import functools
import itertools
import json
import math
import random
import re
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.common_optimizers import optim_db
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import tierflow

DTYPES = (torch.float32, torch.bfloat16)
# Without names or --all: the share of each set's entries, and the most samples of each entry.
SHARE_BY_DEFAULT = {"ops": 0.08, "modules": 0.2, "optimizers": 0.2}
SAMPLES_BY_DEFAULT = 4
CASES_OF_A_RUNTIME = 400
# Small weights get RAM first, so the smallest fill it. The large ones size the window.
HOST_BYTES, BALLAST = 1 << 20, [(1,)] * 160 + [(1 << 17,)] * 2
LAYOUTS = ("whole", "at an offset", "strided")
AUTOCAST_SHARE = 0.25


@dataclass
class Case:
    name: str
    model: nn.Module
    run: Callable  # Takes the model, and whether it is offloaded.


def is_weight(value):
    return (
        type(value) is torch.Tensor
        and value.dtype in DTYPES
        and value.layout == torch.strided
        and value.device.type == "cpu"
        and value.numel() > 0
    )


def holder_of(values, layout):
    """A parameter, of which `view_in` gives the values."""
    values = values.detach()
    if layout != "whole":
        values = torch.stack(
            [values * 0, values, values + 1], 0 if layout == "at an offset" else -1
        )
    return nn.Parameter(values.clone())


def view_in(holder, layout):
    return holder if layout == "whole" else holder.select(0 if layout == "at an offset" else -1, 1)


def backward(result):
    outputs = [
        one.to_dense()
        for one in tree_leaves(result)
        if isinstance(one, torch.Tensor) and one.requires_grad
    ]
    if outputs:
        torch.autograd.backward(outputs, [torch.randn(one.shape).to(one.dtype) for one in outputs])
    return result


class Operands(nn.Module):
    """A block, inside whose call the weights are real tensors."""

    def __init__(self, holders):
        super().__init__()
        self.holders = nn.ParameterList(holders)

    def forward(self, function):
        return function(self.holders)


def autocast(enabled):
    return torch.autocast("cpu", torch.bfloat16, enabled)


def op_case(name, op, sample, rng, then=None, **out):
    operands = sample.input, sample.args, sample.kwargs | out
    layout, is_called = rng.choice(LAYOUTS), rng.random() < 1 / 3
    casts = rng.random() < AUTOCAST_SHARE
    # In that mode, ops that are made of others arrive whole.
    infers = then is None and rng.random() < 1 / 2

    def apply(holders):
        remaining = iter(holders)

        def place(one):
            return view_in(next(remaining), layout) if is_weight(one) else one.detach().clone()

        first, args, kwargs = tree_map_only(torch.Tensor, place, operands)
        return op(first, *args, **kwargs)

    def run(model, _):
        with torch.inference_mode(infers), torch.set_grad_enabled(then is backward):
            with autocast(casts):
                result = model(apply) if is_called else apply(model.holders)
            return then(result) if then else result

    holders = [holder_of(one, layout) for one in tree_leaves(operands) if is_weight(one)]
    notes = ", in a block" * is_called + ", autocast" * casts + ", inference mode" * infers
    return Case(f"{name}, {layout}{notes}", Operands(holders), run)


def overwrite(result):
    """Shows in the weights whether the result is a view of one."""
    for one in tree_leaves(result):
        if isinstance(one, torch.Tensor) and one.layout == torch.strided:
            one.fill_(1)
    return result


def op_cases(info, rng, choose):
    for dtype in DTYPES:
        if not info.supports_dtype(dtype, "cpu"):
            continue
        for number, sample in choose(info.sample_inputs("cpu", dtype)):
            name = f"{dtype} sample {number}"
            yield op_case(f"{name}, forward", info, sample, rng)
            yield op_case(f"{name}, result written", info, sample, rng, overwrite)
            if info.supports_autograd:
                yield op_case(f"{name}, backward", info, sample, rng, backward)
            if info.inplace_variant is not None:
                yield op_case(f"{name}, in place", info.inplace_variant, sample, rng)
            if info.supports_out and (outputs := outputs_for(info, sample)) is not None:
                yield op_case(f"{name}, out", info, sample, rng, out=outputs)


def outputs_for(info, sample):
    operands = sample.input, sample.args, sample.kwargs
    first, args, kwargs = tree_map_only(torch.Tensor, torch.clone, operands)
    try:
        result = info(first, *args, **kwargs)
        return tree_map(torch.zeros_like, tuple(result) if isinstance(result, tuple) else result)
    except Exception:
        return None


def module_cases(info, rng, choose):
    for training in (True, False) if info.train_and_eval_differ else (True,):
        inputs = info.module_inputs_func(info, "cpu", torch.float32, False, training)
        for number, one in choose(inputs):
            if (call := one.forward_input) is None:
                continue
            model = info.module_cls(*one.constructor_input.args, **one.constructor_input.kwargs)
            if info.is_lazy:
                model(*call.args, **call.kwargs)

            def run(with_gradients, as_block, casts, model, _, call=call):
                args, kwargs = copy.deepcopy((call.args, call.kwargs))
                with torch.set_grad_enabled(with_gradients):
                    with autocast(casts):
                        result = (model if as_block else model.forward)(*args, **kwargs)
                    return backward(result)

            for ways in itertools.product((True, False), repeat=2):
                options = *ways, rng.random() < AUTOCAST_SHARE
                name = f"sample {number}, {training=}, (backward, as a block, autocast)={options}"
                own = copy.deepcopy(model.train(training))
                yield Case(name, own, functools.partial(run, *options))


def optimizer_cases(info, *_):
    stock = info.optim_cls
    kinds = {stock, getattr(tierflow, stock.__name__, stock)}
    flags = [{}, *({one: True} for one in ("foreach",) if one in info.supported_impls)]
    flags += [{"fused": True}] if "cpu" in info.supports_fused_on else []
    inputs = info.optim_inputs_func(device="cpu", dtype=torch.float32)
    for one, flag, kind in itertools.product(inputs, flags, sorted(kinds, key=str)):

        def run(model, is_offloaded, options=one.kwargs | flag, kind=kind):
            optimizer = (kind if is_offloaded else stock)(
                model.parameters(), **copy.deepcopy(options)
            )

            def closure():
                optimizer.zero_grad()
                rows = torch.tensor([1, 3, 3])
                sparse = info.only_supports_sparse_grads
                loss = sum(
                    nn.functional.embedding(rows, p, sparse=sparse).cosh().sum() for p in model
                )
                loss.backward()
                return loss

            losses = [optimizer.step(closure) for _ in range(3)]
            return losses, optimizer.state_dict()["state"]

        model = nn.ParameterList([torch.randn(5, 4), torch.randn(6, 3)])
        yield Case(f"{kind.__module__}, {one.desc}, {flag}", model, run)


def outcome(case, model, is_offloaded):
    torch.default_generator.manual_seed(0)
    result = case.run(model, is_offloaded)
    everything = result, [(one, one.grad) for one in model.parameters()], list(model.buffers())

    def plain(one):
        if isinstance(one, torch.Tensor):
            return one.shape if one.is_meta else one.detach().clone().to_dense()
        return one if isinstance(one, int | float | complex) else None

    with torch.no_grad():
        return [plain(one) for one in tree_leaves(everything)]


def judge(case, offloaded):
    """The verdict, and its reason."""
    try:
        expected = outcome(case, case.model, False)
    except Exception:
        return "skipped", "plain PyTorch raises"
    try:
        actual = outcome(case, offloaded, True)
    except Exception as error:
        # Inside a block it is PyTorch that refuses to enlarge a weight.
        is_ours = isinstance(error, tierflow.Error) or re.search(
            "tierflow|not resizable", str(error)
        )
        return "refused" if is_ours else "CRASHED", f"{type(error).__name__}: {error}"
    try:
        torch.testing.assert_close(actual, expected, equal_nan=True)
    except (AssertionError, TypeError) as error:
        return "WRONG", str(error)
    return "right", ""


def run_cases(cases, folder):
    """Yields each case with its verdict. All share one runtime, which is quicker."""
    usable = []
    for case in cases:
        if any(one.numel() for one in case.model.parameters()):
            usable.append(case)
        else:
            yield case, "skipped", "it has no weight"
    if not usable:
        return
    ballast = nn.ParameterList(torch.zeros(one, dtype=torch.bfloat16) for one in BALLAST)
    copies = [copy.deepcopy(case.model) for case in usable]
    whole = nn.ModuleList([ballast, *copies])
    tierflow.offload(whole, device="cpu", host_memory=HOST_BYTES, nvme=folder, threads=1)
    tierflow.SGD(ballast.parameters())  # Trained weights get RAM before the others.
    for case, offloaded in zip(usable, copies, strict=True):
        yield case, *judge(case, offloaded)
    in_ram = tierflow.stats(whole).held_bytes["host"]["weight"]
    assert in_ram < sum(one.nbytes for one in ballast[:-2]), "a sample's weight was in RAM"
    tierflow.close(whole)


SETS = {
    "ops": ({one.full_name: one for one in op_db}, op_cases),
    "modules": ({one.name: one for one in module_db}, module_cases),
    "optimizers": ({one.name: one for one in optim_db}, optimizer_cases),
}


def run_entry(title, name, seed, most_samples):
    """The number of each verdict. Prints the first case of each that is not right."""
    entries, cases_of = SETS[title]
    rng = random.Random(f"{seed} {name}")

    def choose(samples):
        numbered = list(enumerate(samples))
        return rng.sample(numbered, min(most_samples, len(numbered)))

    torch.manual_seed(seed)
    cases, counts = cases_of(entries[name], rng, choose), Counter()
    while some := list(itertools.islice(cases, CASES_OF_A_RUNTIME)):
        with tempfile.TemporaryDirectory() as folder:
            for case, verdict, reason in run_cases(some, folder):
                if verdict not in ("right", "skipped", *counts):
                    print(verdict, name, f"({case.name}):", *reason.split()[:40], flush=True)
                counts[f"{verdict} ({reason})" if verdict == "skipped" else verdict] += 1
    return counts


def has_failed(counts):
    return "WRONG" in counts or "CRASHED" in counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="sets or entries; by default, a random share")
    parser.add_argument("--all", action="store_true", help="every sample of every set")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--progress", type=Path, help="notes the entries that pass, and skips them")
    options = parser.parse_args()
    faulthandler.enable()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True, warn_only=True)  # This also fills `empty` tensors.

    print("seed", options.seed)
    progress = options.progress
    done = json.loads(progress.read_text()) if progress and progress.exists() else {}
    passed = True
    for title, (entries, _) in SETS.items():
        names = [name for name in entries if options.all or {name, title} & {*options.names}]
        most_samples = math.inf
        if not (options.all or options.names):
            count = round(SHARE_BY_DEFAULT[title] * len(entries))
            names = random.Random(options.seed).sample(sorted(entries), count)
            most_samples = SAMPLES_BY_DEFAULT
        total = Counter()
        for name in names:
            key = f"{title} {name}"
            counts = done.get(key) or run_entry(title, name, options.seed, most_samples)
            total.update(counts)
            if progress and key not in done and not has_failed(counts):
                done[key] = counts
                progress.write_text(json.dumps(done))
        if names:
            print(f"{title}, {len(names)} entries:", dict(sorted(total.items())), flush=True)
            passed &= total["right"] > 0 and not has_failed(total)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
