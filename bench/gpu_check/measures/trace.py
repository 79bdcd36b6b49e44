"""That a trace has its lanes, and what it costs."""

import json
from collections import Counter

from gpu_check.cases import (
    OUTPUT,
    TORCH_DEVICE,
    Figures,
    llama,
    placed,
)
from gpu_check.runner import FIGURES
from harness import tracing
from harness.case import GIB


def measure() -> Figures:
    paths = [OUTPUT / "gpu-trace.json", FIGURES.with_name("second-trace.json")]
    ratios = tracing.traced_against_plain(placed(llama(1e9, 2), GIB), TORCH_DEVICE, paths, 7)
    events = json.loads(paths[0].read_text())
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    busy: Counter[str] = Counter()
    for event in events:
        if event["ph"] == "X":
            busy[names[event["tid"]]] += event["dur"] / 1e6
    yield "busy_seconds", busy
    if empty := [lane for lane in ("compute", "upload", "download", "Adam") if not busy[lane] > 0]:
        raise AssertionError(f"the trace shows nothing in {empty}")
    yield "against_no_trace", {"ratio": sorted(ratios)[len(ratios) // 2], "at_most": 1.02}
