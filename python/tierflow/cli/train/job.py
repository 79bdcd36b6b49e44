"""One run of `tierflow train`. Whatever can be refused is refused before the weights load."""

import argparse
import math
import os
import sys
import tempfile
import zlib
from contextlib import ExitStack, closing, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel, PreTrainedTokenizerBase

import tierflow
from tierflow._offload.capacity import check_room_to_train
from tierflow._runtime.transport import find_group
from tierflow.cli import adapters, settings, source
from tierflow.cli.errors import CommandError, reason
from tierflow.cli.job_flags import DEFAULT_SEQ_LEN
from tierflow.cli.optimizers import MOMENTS, Optimizers
from tierflow.cli.plan import fit
from tierflow.cli.source import Source
from tierflow.cli.train import checkpoints, loop, output, result
from tierflow.cli.train.checkpoints import BATCH_SIZE, Checkpoints
from tierflow.cli.train.data import chats, reading
from tierflow.cli.train.data.batches import Batches, Sequences
from tierflow.cli.train.data.reading import Data
from tierflow.cli.train.data.tokens import Encoder
from tierflow.cli.train.loss import Loss
from tierflow.cli.train.team import Team

_CHECKPOINT_BYTES_PER_PARAMETER = 12
# What a resumed run must share with the first, beside the data.
_FIXED_FLAGS = (
    "accumulate lr clip_norm seed seq_len weight_decay loss_on no_packing eval_share "
    "lora lora_alpha lora_dropout lora_targets quantize optimizer"
)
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
    args.seq_len = source.seq_len(args.seq_len, origin.name, origin.config)
    config = _check_model(args, config, origin, ranks)
    saved = checkpoints.saved_identity(args.output) if args.output else None
    args.loss_on = args.loss_on or (saved["--loss-on"] if saved else "answers")
    data = _read_data(args, origin, ranks)
    identity = _identity(args, origin, data, ranks)
    if saved is not None:
        checkpoints.check_identity(args.output, saved, identity, ranks)

    torch.manual_seed(args.seed)
    with ExitStack() as stack:
        model = origin.load(config, args.quantize)
        stack.callback(tierflow.close, model)
        model = _prepare(args, model)
        team = Team(model)
        if team.rank > 0:
            torch.manual_seed(args.seed + team.rank)  # For dropout of its own.
        saves = None
        if args.output is not None:
            files = _tokenizer_files(origin.tokenizer)
            saves = Checkpoints(args.output, args.keep, identity, files, team)
            stack.callback(saves.close)
        outcome = _train(
            args, model, data, saves, has_new_batches=bool(saved and not saved["--data"])
        )
        summary = _summary(outcome, str(tierflow.stats(model)))
        if args.output is None:
            _say(f"{summary}\nnot saved: no --output was given")
            return
        # Saving comes first, so that a closed standard output cannot cost the result.
        try:
            result.save(args, config, origin, model, outcome.log)
        finally:
            _say(summary)
    _say(f"saved to {args.output}")


def _source(args: argparse.Namespace) -> Source:
    if args.model is not None:
        origin = source.pretrained(args.model)
    else:
        dtype = settings.DTYPES[args.dtype or "bf16"]
        origin = source.random_llama(args.shape, args.seq_len or DEFAULT_SEQ_LEN, dtype)
    if args.chat_template is not None:
        origin.tokenizer.chat_template = chats.template_named(args.chat_template)
    return origin


def _check_model(
    args: argparse.Namespace, config: tierflow.Config, origin: Source, ranks: int
) -> tierflow.Config:
    """Returns the settings, with a default budget lowered if the activations need the room."""
    skeleton = source.skeleton(origin.config)
    if args.recompute and not skeleton.supports_gradient_checkpointing:
        raise CommandError(f"{origin.name} cannot recompute activations; drop --recompute")
    line = f"model: {origin.name}, {(parameters := skeleton.num_parameters()):,} parameters"
    dtype = config.dtype or skeleton.dtype
    if args.lora:
        with torch.device("meta"):
            adapters.attach(skeleton, args, dtype)
        line += f", and {skeleton.num_parameters(only_trainable=True):,} in adapters"
    else:
        check_room_to_train(skeleton, config, MOMENTS[args.optimizer])
    if args.output is not None:
        trained = skeleton.num_parameters(only_trainable=True)
        # While a checkpoint is written, the older ones are still there.
        saves = args.keep + 1 - len(checkpoints.find(args.output)) if args.save_every else 0
        written = (trained + parameters * args.merge) * dtype.itemsize
        needed = max(written, trained * saves * _CHECKPOINT_BYTES_PER_PARAMETER)
        output.check(args.output, needed, args.resume)
    config = fit.check_here(skeleton, args, config, ranks)
    _say(line)
    return config


def _read_data(args: argparse.Namespace, origin: Source, ranks: int) -> Data:
    if args.data is None:
        _say("data: random bytes")
        return reading.random_bytes(args.seq_len, args.seed)
    for path in [*args.data, *(args.eval_data or ())]:
        if ranks > 1 and path.is_fifo():
            raise CommandError(f"{path} is a pipe, but each rank reads all data; pass a file")
    vocabulary = origin.config.get_text_config().vocab_size
    encoder = Encoder(origin.tokenizer, vocabulary, args.seq_len, args.loss_on == "answers")
    step_tokens = args.accumulate * args.batch_size * args.seq_len * ranks
    data = reading.read(args, encoder, args.steps * step_tokens if args.steps else sys.maxsize)
    example = reading.show(data.training, origin.tokenizer)
    _say(f"{data.description}\nan example, of which [[this part]] is learnt:\n\n{example}\n")
    return data


def _identity(args: argparse.Namespace, origin: Source, data: Data, ranks: int) -> dict[str, Any]:
    identity = {f"--{name.replace('_', '-')}": getattr(args, name) for name in _FIXED_FLAGS.split()}
    identity[BATCH_SIZE] = args.batch_size * ranks
    identity["--data"] = (
        f"of {data.training.examples_read:,} examples (CRC {data.training.checksum:08x})"
    )
    if args.chat_template is not None:
        checksum = zlib.crc32(str(origin.tokenizer.chat_template).encode())
        identity["--chat-template"] = f"of CRC {checksum:08x}"
    if args.lora:  # Then a checkpoint lacks the model's own weights.
        identity["--model"] = Path(os.path.abspath(origin.name)).name
    return identity


def _tokenizer_files(tokenizer: PreTrainedTokenizerBase) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        paths = (path for path in Path(folder).rglob("*") if path.is_file())
        return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def _prepare(args: argparse.Namespace, model: PreTrainedModel) -> PreTrainedModel:
    if args.recompute:
        if hasattr(model, "activation_checkpointing_enable"):
            model.activation_checkpointing_enable()
        else:  # The transformers of Python 3.10 has only this name, which version 6 drops.
            model.gradient_checkpointing_enable()
    if args.lora:
        torch.manual_seed(args.seed)  # However many numbers loading has drawn.
        model = tierflow.offload(adapters.attach(model, args, model.dtype))
    return model


def _optimizer(args: argparse.Namespace, model: PreTrainedModel) -> Optimizers:
    named = (pair for pair in model.named_parameters() if pair[1].requires_grad or not args.lora)
    return Optimizers(args.optimizer, named, args.lr, args.weight_decay)


def _train(
    args: argparse.Namespace,
    model: PreTrainedModel,
    data: Data,
    saves: Checkpoints | None,
    has_new_batches: bool,
) -> loop.Outcome:
    try:
        optimizer = _optimizer(args, model)
        _say(f"device: {model.device}, {str(model.dtype).removeprefix('torch.')}")
        placement = tierflow.stats(model).placement()
        _say(f"\n{settings.glossary(placement)}\n\n{placement}\n")
        with closing(Loss(model)) as loss:
            if not loss.is_tiled:
                _say("note: this model computes its loss in its own way, which holds all logits")
            if not (loss.separates_examples or args.no_packing):
                _say("note: this model cannot keep packed examples apart, so they are not packed")
            recipe = _recipe(args, data, Team(model), loss.separates_examples, has_new_batches)
            return loop.Run(model, optimizer, loss, recipe, saves).train()
    except Exception as error:
        # PyTorch's CPU allocator has no exception type of its own.
        if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise CommandError(
                f"no memory for the activations of {args.batch_size} x {args.seq_len} tokens "
                f"({reason(error)}); lower --batch-size, --seq-len or the memory budget, "
                "or pass --recompute"
            ) from error
        raise


def _recipe(
    args: argparse.Namespace, data: Data, team: Team, can_pack: bool, has_new_batches: bool
) -> loop.Recipe:
    packs = can_pack and not args.no_packing
    deal = partial(Batches, batch_size=args.batch_size, rank=team.rank, ranks=team.size)
    sequences = Sequences(data.training, args.seq_len, args.seed, packs)
    step_sequences = args.accumulate * args.batch_size * team.size
    taken = math.ceil(args.epochs * len(sequences)) if args.epochs else args.steps * step_sequences
    steps = math.ceil(taken / step_sequences)
    if args.data is not None:
        share = data.training.counts["examples"] / data.training.examples_read
        _say(f"run: {steps:,} steps, {share * taken / len(sequences):.3g} passes over the data")
    held_out = None
    if data.held_out is not None:
        others = Sequences(data.held_out, args.seq_len, args.seed, packs)
        held_out = deal(others, limit=len(others))
    return loop.Recipe(
        batches=deal(sequences, limit=taken),
        held_out=held_out,
        schedule=loop.Schedule(steps, args.warmup, args.schedule),
        accumulate=args.accumulate,
        clip_norm=args.clip_norm,
        save_every=args.save_every,
        eval_every=args.eval_every,
        has_new_batches=has_new_batches,
    )


def _summary(outcome: loop.Outcome, stats: str) -> str:
    progress = outcome.progress
    lines = [
        f"\n{stats}\n",
        f"trained: {outcome.timed_steps:,} steps, {outcome.tokens:,} tokens in "
        f"{outcome.seconds:,.1f} s ({outcome.tokens / outcome.seconds:,.0f} tokens/s)",
        f"loss: {progress.loss_before:.4f} before, {outcome.loss_after:.4f} after "
        "(on the run's first batches)",
    ]
    if held_out := outcome.log.values("eval_loss"):
        (first_step, first), (_, last) = held_out[0], held_out[-1]
        when = f"at step {first_step:,}" if first_step else "before"
        lines.append(f"held-out loss: {first:.4f} {when}, {last:.4f} after")
    if progress.skipped_steps:
        lines.append(f"skipped: {progress.skipped_steps:,} steps whose fp16 gradients overflowed")
    return "\n".join(lines)
