"""The run's log, one JSON object a line, and its losses as a picture."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

NAME = "train-log.jsonl"
PLOT_NAME = "loss.svg"

_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 620, 30, 320
_CURVES = {"loss": ("training", "#1050b0"), "eval_loss": ("held out", "#d06000")}
_MOST_POINTS = 500


class Log:
    def __init__(self, folder: Path | None, steps_done: int) -> None:
        """Drops what an earlier run has logged after `steps_done`. Raises `OSError`."""
        self._path = folder and folder / NAME
        self._entries: list[dict[str, Any]] = []
        if self._path is None:
            return
        if steps_done and self._path.exists():
            for line in self._path.read_bytes().splitlines():
                # A kill may have cut the last line short.
                with suppress(ValueError, KeyError, TypeError):
                    entry = json.loads(line)
                    # A held-out loss is measured after the checkpoint of its step.
                    if entry["step"] + ("eval_loss" in entry) <= steps_done:
                        self._entries.append(entry)
        self._path.write_text(self._text())

    def add(self, **entry: Any) -> None:
        self._entries.append(entry)
        # A mount that cannot append, or a full disk, must not end the run. `write` makes up for it.
        if self._path is not None:
            with suppress(OSError), self._path.open("a") as file:
                file.write(json.dumps(entry) + "\n")

    def values(self, key: str) -> list[tuple[int, float]]:
        """With their steps."""
        return [(one["step"], one[key]) for one in self._entries if key in one]

    def write(self, folder: Path) -> None:
        (folder / NAME).write_text(self._text())
        if curves := {key: _thinned(points) for key in _CURVES if (points := self.values(key))}:
            (folder / PLOT_NAME).write_text(_plot(curves))

    def _text(self) -> str:
        return "".join(json.dumps(entry) + "\n" for entry in self._entries)


def _thinned(points: list[tuple[int, float]]) -> list[tuple[int, float]]:
    """A long curve as the means of neighbours."""
    size = len(points) // _MOST_POINTS + 1
    groups = (points[first : first + size] for first in range(0, len(points), size))
    return [(group[-1][0], sum(loss for _, loss in group) / len(group)) for group in groups]


def _plot(curves: dict[str, list[tuple[int, float]]]) -> str:
    steps, losses = zip(*(point for points in curves.values() for point in points), strict=True)
    last, low = max(*steps, 1), min(losses)
    height = max(losses) - low or 1.0

    def x(step: float) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * step / last:.1f}"

    def y(loss: float) -> str:
        return f"{_BOTTOM - (_BOTTOM - _TOP) * (loss - low) / height:.1f}"

    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" width="660" height="360" font-size="12" '
        'font-family="sans-serif" text-anchor="middle" style="background:white">',
        f'<text x="{x(last / 2)}" y="{_BOTTOM + 35}">step</text>',
    ]
    for quarter in range(5):
        loss, step = low + height * quarter / 4, last * quarter // 4
        parts += [
            f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{y(loss)}" y2="{y(loss)}" stroke="#ddd"/>',
            f'<text x="{_LEFT - 28}" y="{y(loss)}" dy="4">{loss:.3f}</text>',
            f'<text x="{x(step)}" y="{_BOTTOM + 18}">{step:,}</text>',
        ]
    for column, (key, points) in enumerate(curves.items()):
        name, colour = _CURVES[key]
        line = " ".join(f"{x(step)},{y(loss)}" for step, loss in points)
        parts += [
            f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>',
            f'<text x="{_LEFT + 50 + 110 * column}" y="18" fill="{colour}">{name} loss</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
