"""One run of `tierflow train`. Whatever can be refused is refused before the weights load."""

import argparse
import os
import sys
import tempfile
import zlib
from contextlib import ExitStack, closing, redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from transformers import PreTrainedModel

import tierflow
from tierflow._checkpoint.export import export_alone
from tierflow._offload.capacity import check_room_to_train
from tierflow._runtime.transport import find_group
from tierflow.cli import settings, shape
from tierflow.cli.errors import CommandError, reason
from tierflow.cli.train import DEFAULT_SEQ_LEN, checkpoints, documents, loop, output, source, tokens
from tierflow.cli.train.batches import Batches
from tierflow.cli.train.checkpoints import BATCH_SIZE, Checkpoints
from tierflow.cli.train.source import Source
from tierflow.cli.train.team import Team

_CHECKPOINT_BYTES_PER_PARAMETER = 12
_say = partial(print, flush=True)


def run(args: argparse.Namespace, config: tierflow.Config) -> None:
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    group = find_group(config)
    with ExitStack() as stack:
        if group is not None and group.rank() > 0:
            nowhere = stack.enter_context(open(os.devnull, "w"))
            stack.enter_context(redirect_stdout(nowhere))
        _run(args, config, ranks=1 if group is None else group.size())


def _run(args: argparse.Namespace, config: tierflow.Config, ranks: int) -> None:
    origin = _source(args)
    seq_len = _seq_len(args.seq_len, origin)
    _check_model(args, config, origin)
    run_tokens = args.steps * args.accumulate * args.batch_size * seq_len * ranks
    ids = _read_data(args, origin, seq_len, run_tokens)

    torch.manual_seed(args.seed)
    model = origin.load(config)
    team = Team(model)
    if team.rank > 0:
        torch.manual_seed(args.seed + team.rank)  # For dropout of its own.
    if args.recompute:
        if hasattr(model, "activation_checkpointing_enable"):
            model.activation_checkpointing_enable()
        else:  # The transformers of Python 3.10 has only this name, which version 6 drops.
            model.gradient_checkpointing_enable()
    with ExitStack() as stack:
        stack.callback(tierflow.close, model)
        saves = args.output and stack.enter_context(
            closing(_checkpoints(args, origin, seq_len, ids, team))
        )
        batches = Batches(ids, seq_len, args.batch_size, args.seed, team.rank, ranks)
        outcome = _train(args, model, batches, saves)
        step_tokens = run_tokens // args.steps
        summary = _summary(args, outcome, step_tokens, str(tierflow.stats(model)))
        if args.output is None:
            _say(f"{summary}\nnot saved: no --output was given")
            return
        # Saving comes first, so that a closed standard output cannot cost the result.
        try:
            team.on_first(partial(output.save, args.output, partial(_write, model, origin)))
        finally:
            _say(summary)
    _say(f"saved to {args.output}")


def _checkpoints(
    args: argparse.Namespace, origin: Source, seq_len: int, ids: NDArray[np.int32], team: Team
) -> Checkpoints:
    flags = ("accumulate", "lr", "clip_norm", "seed")
    identity = {f"--{name.replace('_', '-')}": getattr(args, name) for name in flags}
    identity[BATCH_SIZE] = args.batch_size * team.size
    identity["--seq-len"] = seq_len
    identity["--data"] = f"of {len(ids):,} tokens (CRC {zlib.crc32(ids.data):08x})"
    with tempfile.TemporaryDirectory() as folder:
        origin.tokenizer.save_pretrained(folder)
        paths = (path for path in Path(folder).rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    return Checkpoints(args.output, args.keep, identity, files, team)


def _source(args: argparse.Namespace) -> Source:
    if args.model is not None:
        return source.pretrained(args.model)
    dtype = settings.DTYPES[args.dtype or "bf16"]
    return source.random_llama(args.shape, args.seq_len or DEFAULT_SEQ_LEN, dtype)


def _seq_len(wanted: int | None, origin: Source) -> int:
    limit = origin.position_limit
    if wanted is None:
        return min(DEFAULT_SEQ_LEN, limit or DEFAULT_SEQ_LEN)
    if limit is not None and wanted > limit:
        raise CommandError(
            f"--seq-len {wanted} is more than the {limit} positions of {origin.name}; lower it"
        )
    return wanted


def _check_model(args: argparse.Namespace, config: tierflow.Config, origin: Source) -> None:
    skeleton = origin.skeleton()
    if args.recompute and not skeleton.supports_gradient_checkpointing:
        raise CommandError(f"{origin.name} cannot recompute activations; drop --recompute")
    parameters = skeleton.num_parameters()
    if args.output is not None:
        dtype = settings.DTYPES.get(args.dtype, skeleton.dtype)
        # While a checkpoint is written, the older ones are still there.
        saves = args.keep + 1 - len(checkpoints.find(args.output)) if args.save_every else 0
        each = max(dtype.itemsize, saves * _CHECKPOINT_BYTES_PER_PARAMETER)
        output.check(args.output, parameters * each, args.resume)
    check_room_to_train(skeleton, config)
    _say(f"model: {origin.name}, {parameters:,} parameters")


def _read_data(
    args: argparse.Namespace, origin: Source, seq_len: int, run_tokens: int
) -> NDArray[np.int32]:
    if args.data is None:
        _say("data: random bytes")
        count = max(seq_len, tokens.MINIMUM_TOKENS)
        return np.random.default_rng(args.seed).integers(shape.BYTE_VALUES, size=count, dtype="i4")

    scratch = args.nvme[0] if args.nvme else None
    with closing(documents.read(args.data, args.text_field)) as passages:
        data = tokens.tokenize(passages, origin.tokenizer, run_tokens, scratch)
    count = len(data.ids)
    if count < seq_len:
        raise CommandError(
            f"{args.data} holds {count:,} tokens, fewer than one sequence of {seq_len:,}; "
            "add text or lower --seq-len"
        )
    vocabulary = origin.config.get_text_config().vocab_size
    if (largest := int(data.ids.max())) >= vocabulary:
        raise CommandError(
            f"{args.data} needs token {largest}, but {origin.name} has embeddings for only "
            f"{vocabulary}; resize them, or save the matching tokenizer with the model"
        )

    kind = "JSON Lines" if documents.is_json_lines(args.data, args.text_field) else "plain text"
    extent = f"{count:,} tokens" if data.whole_file else f"only its first {count:,} tokens"
    _say(
        f"data: {args.data} as {kind}, {extent}; "
        f"this run takes {run_tokens:,} ({run_tokens / count:.3g} passes)"
    )
    return data.ids


def _train(
    args: argparse.Namespace, model: PreTrainedModel, batches: Batches, saves: Checkpoints | None
) -> loop.Outcome:
    try:
        optimizer = tierflow.AdamW(model.parameters(), lr=args.lr, weight_decay=0.0)
        _say(f"device: {model.device}, {str(model.dtype).removeprefix('torch.')}")
        _say(f"\n{tierflow.stats(model).placement()}\n")
        recipe = loop.Recipe(args.steps, args.accumulate, args.clip_norm, args.save_every)
        return loop.Run(model, optimizer, batches, recipe, saves).train()
    except Exception as error:
        # PyTorch's CPU allocator has no exception type of its own.
        if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise CommandError(
                f"no memory for the activations of {batches.batch_size} x {batches.seq_len} tokens "
                f"({reason(error)}); lower --batch-size, --seq-len or the memory budget, "
                "or pass --recompute"
            ) from error
        raise


def _write(model: PreTrainedModel, origin: Source, folder: Path) -> None:
    export_alone(model, folder)
    origin.tokenizer.save_pretrained(folder)


def _summary(args: argparse.Namespace, outcome: loop.Outcome, step_tokens: int, stats: str) -> str:
    progress, count = outcome.progress, outcome.timed_steps * step_tokens
    lines = [
        f"\n{stats}\n",
        f"trained: {outcome.timed_steps:,} steps, {count:,} tokens in {outcome.seconds:,.1f} s "
        f"({count / outcome.seconds:,.0f} tokens/s)",
        f"loss: {progress.loss_before:.4f} before, {outcome.loss_after:.4f} after "
        f"(on the run's first {outcome.probe_sequences} sequences)",
    ]
    if progress.skipped_steps:
        lines.append(f"skipped: {progress.skipped_steps:,} steps whose fp16 gradients overflowed")
    return "\n".join(lines)
