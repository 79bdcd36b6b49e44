"""Finds the parameters that a session should take over, and refuses those that it cannot."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch

from tierflow import _core
from tierflow._config.settings import Config
from tierflow._core import ConfigError, UsageError
from tierflow._params.foreign import quantised_in, refuse_managed
from tierflow._params.parameters import member_of
from tierflow._runtime.record import DTYPES
from tierflow._tensor.handle import Handle, is_dense


@dataclass
class Candidate:
    """The parameters over one range of memory."""

    name: str
    layout: torch.Tensor  # On the meta device, in the compute type.
    gradient_dtype: torch.dtype
    parameters: list[torch.Tensor]
    values: torch.Tensor
    excluded: bool = False

    @staticmethod
    def of(
        name: str,
        parameter: torch.Tensor,
        config: Config,
        dtype: torch.dtype | None = None,
        values: torch.Tensor | None = None,
    ) -> "Candidate":
        values = parameter if values is None else values
        dtype = dtype or config.dtype or values.dtype
        # Loss scaling needs gradients in fp32 to divide them.
        gradient_dtype = config.grad_dtype or (torch.float32 if dtype == torch.float16 else dtype)
        layout = torch.empty_like(values, dtype=dtype, device="meta")
        return Candidate(name, layout, gradient_dtype, [parameter], values)

    @property
    def trained(self) -> bool:
        return any(parameter.requires_grad for parameter in self.parameters)

    @property
    def keeps_master(self) -> bool:
        """Whether the compute type would round away bits that training should keep."""
        return self.trained and self.layout.dtype not in (self.values.dtype, torch.float32)

    def spec(self, config: Config) -> _core.TensorSpec:
        dtypes = DTYPES[self.layout.dtype], DTYPES[self.gradient_dtype]
        moments = _core.MomentType[config.moment_dtype]
        return _core.TensorSpec(self.name, self.layout.numel(), *dtypes, self.keeps_master, moments)


def is_offloadable(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (*DTYPES, torch.float64) and tensor.numel() > 0


def is_plain(parameter: torch.Tensor) -> bool:
    return type(parameter) is torch.nn.Parameter and parameter.layout == torch.strided


def excluded_in(models: Sequence[torch.nn.Module], config: Config, strict: bool) -> set[int]:
    """The ids of the parameters that are quantised, or that `exclude` matches by any name."""
    named = [pair for model in models for pair in model.named_parameters(remove_duplicate=False)]
    excluded = {one for model in models for one in quantised_in(model)}
    for pattern in config.exclude:
        matches = {
            id(parameter)
            for name, parameter in named
            if name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
        }
        if strict and named and not matches:
            raise ConfigError(
                f"exclude={pattern!r} matches no parameter; a pattern is a whole name such as "
                f"{named[-1][0]!r}, in which * stands for any text"
            )
        excluded |= matches
    return excluded


def find_candidates(model: torch.nn.Module, config: Config, excluded: set[int]) -> list[Candidate]:
    """Raises for any parameter that cannot be offloaded correctly, and changes nothing."""
    refuse_managed(model)
    candidates: dict[object, Candidate] = {}
    quantised = quantised_in(model)
    for name, parameter in model.named_parameters():
        if member_of(parameter) is not None:
            continue
        if problem := _problem(parameter, config):
            if id(parameter) in excluded and not parameter.is_meta:
                continue
            raise UsageError(f"cannot offload {name}: it {problem}")
        if not is_offloadable(parameter):
            continue
        place = parameter.device, parameter.data_ptr(), parameter.dtype
        key = *place, parameter.shape, parameter.stride()
        if key in candidates:
            candidates[key].parameters.append(parameter)
        else:
            dtype = parameter.dtype if id(parameter) in quantised else None
            candidates[key] = Candidate.of(name, parameter, config, dtype)
        candidates[key].excluded |= id(parameter) in excluded
    _check_overlaps([(one.name, one.values) for one in candidates.values()], model.named_buffers())
    return list(candidates.values())


def _problem(parameter: torch.Tensor, config: Config) -> str | None:
    if torch.nn.parameter.is_lazy(parameter):
        return "is not initialised; run one forward pass first"
    if isinstance(parameter, Handle):
        return "is a view of an offloaded tensor; make it from tensor.clone()"
    if parameter.is_meta:
        return "is on the meta device; load or initialise it first"
    if not is_offloadable(parameter):
        return None
    if not is_plain(parameter):
        return f"is a {type(parameter).__name__} of layout {parameter.layout}, not a plain one"
    if parameter.dtype == torch.float64 and config.dtype is None:
        return 'is float64; pass dtype="fp32" to convert it'
    return None


def _check_overlaps(
    parameters: list[tuple[str, torch.Tensor]], buffers: Iterable[tuple[str, torch.Tensor]]
) -> None:
    """After the move, a write to one of two overlapping tensors would not reach the other."""
    spans = []
    for is_parameter, tensors in ((True, parameters), (False, buffers)):
        for name, tensor in tensors:
            if (
                type(tensor) in (torch.Tensor, torch.nn.Parameter)
                and tensor.layout == torch.strided
                and tensor.numel() > 0
                and not tensor.is_meta
                and is_dense(tensor)
            ):
                first = tensor.data_ptr()
                spans.append((first, first + tensor.nbytes, name, is_parameter))
    reach = {True: (0, ""), False: (0, "")}
    for first, end, name, is_parameter in sorted(spans):
        for other_is_parameter, (other_end, other) in reach.items():
            if first < other_end and (is_parameter or other_is_parameter):
                raise UsageError(
                    f"cannot offload {other} and {name}: they overlap in memory; give one of them "
                    "its own with clone(), or tie them as one Parameter"
                )
        reach[is_parameter] = max(reach[is_parameter], (end, name))
