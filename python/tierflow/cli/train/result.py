"""What a run leaves in its output folder: a model, or an adapter and perhaps the merged model."""

import argparse
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import tierflow
from tierflow._checkpoint.export import export_alone
from tierflow.cli import adapters
from tierflow.cli.errors import CommandError
from tierflow.cli.source import Source
from tierflow.cli.train import output
from tierflow.cli.train.log import Log
from tierflow.cli.train.team import Team


def save(
    args: argparse.Namespace, config: tierflow.Config, origin: Source, model: Any, log: Log
) -> None:
    """All ranks call it. A merge uses the model up."""

    def write(one: Any, is_adapter: bool, folder: Path) -> None:
        def fill(folder: Path) -> None:
            adapters.write(one, folder) if is_adapter else export_alone(one, folder)
            origin.tokenizer.save_pretrained(folder)
            log.write(folder)

        Team(one).on_first(partial(output.save, folder, fill, output.ADAPTER))

    if not args.merge:
        write(model, bool(args.lora), args.output)
        return
    # The adapter comes first, so that a merge that fails cannot cost the run.
    adapter = args.output / output.ADAPTER
    write(model, True, adapter)
    with ExitStack() as stack:
        try:
            if args.quantize:
                # Merged into the quantised weights, most of the change would be rounded away.
                import peft

                tierflow.close(model)
                base = origin.load(config)
                stack.callback(tierflow.close, base)
                model = tierflow.offload(peft.PeftModel.from_pretrained(base, str(adapter)))
            merged = model.merge_and_unload()
        except tierflow.Error as error:
            raise CommandError(
                f"the adapter is in {adapter}, but merging failed: {error}"
            ) from error
        write(merged, False, args.output)
