"""One rank of one side, in its own process and scratch folder: SIDE OPTIONS_AS_JSON"""

import hashlib
import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from harness import products, timing
from harness.case import MIB, Shape
from harness.trainers import TRAINERS
from race.sides import SIDES

_LINK = ("upload", "download", "send")


def run(
    rank: int,
    name: str,
    steps: int,
    tokens: int,
    parameters: float | None,
    trace: str | None,
    widen: bool,
) -> dict[str, Any]:
    if widen:
        products.widen()
    side = SIDES[name]
    tokens //= side.case.micro_batches
    case = side.case if side.case.update_alone else replace(side.case, tokens=tokens)
    if parameters:
        case = replace(case, shape=Shape.of(parameters))
    device = torch.device("cuda", rank) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if side.is_ours:
        case.settings.update(trace=trace, nvme=os.getcwd() if side.on_disk else None)
        if device.type == "cuda":
            # Or the whole model would stay on the GPU, while the others offload theirs.
            case.settings["device_memory"] = 2 * case.shape.parameters + 256 * MIB
    trainer = TRAINERS[case.trainer](case, device)
    spans, losses = timing.run(trainer, steps)
    figures = {
        "parameters": case.shape.parameters,
        "seconds": [span.seconds for span in spans],
        "disk_bytes": [span.read_bytes + span.written_bytes for span in spans],
        "link_bytes": sum(spans[-1].moved_bytes.get(route, 0) for route in _LINK),
        "peak_rss_bytes": timing.counters("status", "VmHWM")[0] * 1024,
        "losses": losses,
        "stats": trainer.stats(),
    }
    if side.is_ours:
        bits = hashlib.sha256()
        for weight in trainer.model.parameters():
            bits.update(weight.detach().cpu().view(torch.int16).numpy().tobytes())
        figures["weights_sha256"] = bits.hexdigest()
    return figures


if __name__ == "__main__":
    own_rank = int(os.environ["RANK"])
    found = run(own_rank, sys.argv[1], **json.loads(sys.argv[2]))
    Path(f"rank{own_rank}.json").write_text(json.dumps(found))
