"""Lets the quantisers of transformers and PEFT work on a model that no tier holds whole."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from tierflow._core import ConfigError
from tierflow._offload.building import Builder, Module, is_building
from tierflow._offload.members import members_of
from tierflow._params import blocks, formats
from tierflow._params.foreign import is_quantised
from tierflow._runtime.sources import CPU

_STREAMED = ("bitsandbytes", "torchao", "fp8")


def check_device_map(device_map: Any, device: torch.device) -> None:
    places = device_map.values() if isinstance(device_map, Mapping) else [device_map]
    for place in places:
        try:
            named = torch.device("cuda", place) if isinstance(place, int) else torch.device(place)
        except (RuntimeError, TypeError):
            named = None
        if named is None or named.type != device.type or named.index not in (None, device.index):
            raise ConfigError(
                f"device_map names {place!r}, but tierflow places the model itself, for {device}; "
                "leave device_map out of model_kwargs, and choose with device="
            )


class Quantiser:
    """Learns which one a load uses, and tells it where to work."""

    def __init__(self, device: torch.device) -> None:
        self.chosen: Any = None
        self._device = device

    @property
    def method(self) -> str | None:
        return None if self.chosen is None else _method_of(self.chosen.quantization_config)

    def choose(
        self, stock: Any, config: Any, wanted: Any, _map: Any, *args: Any, **options: Any
    ) -> Any:
        try:
            self.chosen, config, _ = stock(config, wanted, {"": self._device}, *args, **options)
        except ImportError:  # Installing its library would not help.
            _check_format(getattr(config, "quantization_config", None))
            raise
        if self.chosen is None:
            return None, config, None
        _check_format(self.chosen.quantization_config)
        # Quantising takes the device's kernels. What is quantised already need not go there.
        return self.chosen, config, {"": CPU if self.chosen.pre_quantized else self._device}

    def packed_bytes(self, model: Module, name: str, parameter: torch.Tensor) -> int | None:
        """What a parameter of the skeleton will take without its scales, if it is quantised."""
        if self.chosen is not None and self.chosen.param_needs_quantization(model, name):
            return int(parameter.numel() * self.chosen.param_element_size(model, name, parameter))
        return None


def _method_of(config: Any) -> str | None:
    method = (config if isinstance(config, dict) else vars(config)).get("quant_method")
    return getattr(method, "value", method)


def _check_format(config: Any) -> None:
    if config is None or getattr(config, "dequantize", False):
        return
    if (method := _method_of(config)) not in (None, *_STREAMED):
        raise ConfigError(
            f"weights in the {method} format cannot stream; use a checkpoint in 16 bits, or in a "
            "format of bitsandbytes, torchao or FP8"
        )


def freeze_wrappers(model: Module) -> None:
    """The loader asks for a gradient for whatever claims a floating-point type."""
    for parameter in model.parameters():
        if formats.is_wrapper(parameter):
            parameter.requires_grad = False


def replacing_weights(stock: Any, model: Module, *args: Any, **options: Any) -> Any:
    """For a method that gives quantised layers new weights, which would pile up on the device."""
    with taking_new_weights(model):
        return stock(model, *args, **options)


@contextmanager
def taking_new_weights(model: Module) -> Iterator[None]:
    members = members_of(model)
    if len(members) != 1 or is_building() or not any(map(is_quantised, model.modules())):
        yield
        return
    builder = _Replacer(members[0], model)
    try:
        with builder.watching():
            yield
        builder.take_all()
    finally:
        blocks.attach(members[0], model)
    members[0].session.make_room()


class _Replacer(Builder):
    def __init__(self, member: Any, model: Module) -> None:
        super().__init__(member)
        self._prefixes = {id(one): prefix for prefix, one in model.named_modules()}

    def name_of(self, module: Module, name: str) -> str:
        prefix = self._prefixes.get(id(module))
        return super().name_of(module, name) if prefix is None else f"{prefix}.{name}"
