"""The factor that keeps fp16 gradients in range, by DeepSpeed's rule."""

from tierflow._config.deepspeed_options import Options
from tierflow._core import UsageError


class LossScale:
    def __init__(self, options: Options, is_fp16: bool) -> None:
        def value(name: str, default: float) -> float:
            return float(options.values.get(f"fp16.{name}", default))

        fixed = value("loss_scale", 0) if is_fp16 else 1
        self.is_dynamic = not fixed
        self.value = fixed or 2 ** value("initial_scale_power", 16)
        self._least = value("min_loss_scale", 1)
        self._window_steps = value("loss_scale_window", 1000)
        self._hysteresis = self._chances = value("hysteresis", 2)
        self._consecutive = value("consecutive_hysteresis", False)
        self._clean_steps = 0
        if self.is_dynamic and not (self._least and self._window_steps):
            raise options._error("fp16.min_loss_scale and fp16.loss_scale_window must be above 0")

    def update(self, overflow: bool) -> None:
        if not self.is_dynamic:
            return
        if overflow:
            self._after_overflow()
            return
        grows = self._clean_steps > 0 and self._clean_steps % self._window_steps == 0
        self._clean_steps += 1
        if grows:
            self.value *= 2
        if grows or self._consecutive:
            self._chances = self._hysteresis

    def _after_overflow(self) -> None:
        if self._chances > 1:
            self._chances -= 1
        elif self.value > self._least:
            self.value = max(self.value / 2, self._least)
        else:
            raise UsageError(
                f"the gradients are not finite even at fp16.min_loss_scale ({self._least:g}), so "
                "the step was skipped; train in bf16, or lower the learning rate"
            )
        self._clean_steps = 0

    def state_dict(self) -> dict[str, float] | None:
        state = {"value": self.value, "chances": self._chances, "clean_steps": self._clean_steps}
        return state if self.is_dynamic else None

    def load_state_dict(self, state: dict[str, float] | None) -> None:
        if state and self.is_dynamic:
            self.value, self._chances = state["value"], state["chances"]
            self._clean_steps = int(state["clean_steps"])
