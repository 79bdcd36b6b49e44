"""Finds the parameters that a session should take over, and refuses those that it cannot."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import torch

from tierflow import _core
from tierflow._config.settings import Config
from tierflow._core import ConfigError, UsageError
from tierflow._params.foreign import needing_fp32_in, quantised_in, refuse_managed
from tierflow._params.formats import is_packed
from tierflow._params.parameters import member_of
from tierflow._runtime.record import DTYPES
from tierflow._tensor.handle import Handle, extent, is_dense


@dataclass
class Candidate:
    """The parameters over one range of memory."""

    name: str
    layout: torch.Tensor  # On the meta device, in the compute type.
    gradient_dtype: torch.dtype
    parameters: list[torch.Tensor]
    values: torch.Tensor
    excluded: bool = False
    packed: bool = False  # Whether it is frozen bytes, of any type.
    stays_handle: bool = False
    place: tuple[Path, int] | None = None  # The file and the offset at which the values lie.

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

    @staticmethod
    def of_packed(
        name: str,
        tensor: torch.Tensor,
        stays_handle: bool = False,
        values: torch.Tensor | None = None,
    ) -> "Candidate":
        values = tensor if values is None else values
        layout = torch.empty_like(values, device="meta")
        return Candidate(name, layout, layout.dtype, [tensor], values, False, True, stays_handle)

    @property
    def trained(self) -> bool:
        return not self.packed and any(parameter.requires_grad for parameter in self.parameters)

    @property
    def keeps_master(self) -> bool:
        """Whether the compute type would round away bits that training should keep."""
        return self.trained and self.layout.dtype not in (self.values.dtype, torch.float32)

    def spec(self, config: Config) -> _core.TensorSpec:
        if self.packed:
            spec = _core.TensorSpec.of_bytes(self.name, self.layout.nbytes)
        else:
            dtypes = DTYPES[self.layout.dtype], DTYPES[self.gradient_dtype]
            elements, moments = self.layout.numel(), _core.MomentType[config.moment_dtype]
            spec = _core.TensorSpec(self.name, elements, *dtypes, self.keeps_master, moments)
        if self.place is not None:
            spec.file, spec.file_offset_bytes = self.place
        return spec


def merge_aliases(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Those over the same memory in the same way become one."""
    merged: dict[object, Candidate] = {}
    for candidate in candidates:
        values, key = candidate.values, object()
        if isinstance(values, Handle):
            key = id(values)
        else:
            key = values.device, values.data_ptr(), values.dtype, values.shape, values.stride()
        first = merged.setdefault(key, candidate)
        if not any(values is one for one in first.parameters):
            first.parameters.append(values)
        first.excluded |= candidate.excluded
    return list(merged.values())


def in_order(model: torch.nn.Module, candidates: list[Candidate]) -> list[Candidate]:
    """That of their modules, since the first layers get the faster tier."""
    places = {name: index for index, (name, _) in enumerate(model.named_modules())}
    return sorted(candidates, key=lambda one: places.get(one.name.rpartition(".")[0], 0))


def is_offloadable(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (*DTYPES, torch.float64) and tensor.numel() > 0


def is_plain(parameter: torch.Tensor) -> bool:
    return type(parameter) is torch.nn.Parameter and parameter.layout == torch.strided


def excluded_in(models: Sequence[torch.nn.Module], config: Config, strict: bool) -> set[int]:
    """The ids of the tensors and modules that `exclude` matches by any name, and of the biases and
    scalars of quantised layers, which replace them as they run."""
    named = [pair for model in models for pair in model.named_parameters(remove_duplicate=False)]
    buffers = [pair for model in models for pair in model.named_buffers(remove_duplicate=False)]
    excluded = {
        id(one)
        for model in models
        for name, one in quantised_in(model)
        if (name == "bias" or one.dim() == 0) and not is_packed(one)
    }
    for pattern in config.exclude:
        matches = _matching(pattern, [*named, *buffers])
        if strict and named and not matches:
            raise ConfigError(
                f"exclude={pattern!r} matches no parameter; a pattern is a whole name such as "
                f"{named[-1][0]!r}, in which * stands for any text"
            )
        excluded |= matches.union(*(_matching(pattern, one.named_modules()) for one in models))
    return excluded


def _matching(pattern: str, named: Iterable[tuple[str, object]]) -> set[int]:
    return {
        id(one)
        for name, one in named
        if name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
    }


def compute_types(
    model: torch.nn.Module, config: Config, excluded: set[int]
) -> Callable[[torch.Tensor], torch.dtype]:
    """Gives each parameter's type once it is offloaded."""
    wide = needing_fp32_in(model, config.dtype)
    raw = excluded | {id(one) for _, one in quantised_in(model)}

    def type_of(parameter: torch.Tensor) -> torch.dtype:
        if id(parameter) in raw or is_packed(parameter):
            return parameter.dtype
        return torch.float32 if id(parameter) in wide else config.dtype or parameter.dtype

    return type_of


def find_candidates(model: torch.nn.Module, config: Config, excluded: set[int]) -> list[Candidate]:
    """All but packed ones. Raises for any that cannot be offloaded, and changes nothing."""
    refuse_managed(model)
    found = []
    type_of = compute_types(model, config, excluded)
    for name, parameter in model.named_parameters():
        if member_of(parameter) is not None or (is_packed(parameter) and not parameter.is_meta):
            continue
        if problem := _problem(parameter, type_of(parameter)):
            if id(parameter) in excluded and not parameter.is_meta:
                continue
            raise UsageError(f"cannot offload {name}: it {problem}")
        if not is_offloadable(parameter):
            continue
        found.append(Candidate.of(name, parameter, config, type_of(parameter)))
        found[-1].excluded = id(parameter) in excluded
    candidates = merge_aliases(found)
    _check_overlaps([(one.name, one.values) for one in candidates], model.named_buffers())
    return candidates


def _problem(parameter: torch.Tensor, dtype: torch.dtype) -> str | None:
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
    if dtype == torch.float64:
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
            ):
                low, high = extent(tensor, tensor.dtype)
                first = tensor.data_ptr()
                end = first + (high - low) * tensor.itemsize
                spans.append(_Span(first, end, name, is_parameter, tensor))
    reaching: list[_Span] = []
    for span in sorted(spans, key=lambda one: one.first):
        reaching = [other for other in reaching if other.end > span.first]
        for other in reaching:
            if (span.is_parameter or other.is_parameter) and _overlap(other, span):
                raise UsageError(
                    f"cannot offload {other.name} and {span.name}: they overlap in memory; give "
                    "one of them its own with clone(), or tie them as one Parameter"
                )
        reaching.append(span)


class _Span(NamedTuple):
    first: int
    end: int
    name: str
    is_parameter: bool
    tensor: torch.Tensor


def _overlap(low: _Span, high: _Span) -> bool:
    """The ranges of addresses do, but strided tensors may lie in each other's gaps."""
    if is_dense(low.tensor) and is_dense(high.tensor):
        return True
    marks = torch.zeros(max(low.end, high.end) - low.first, dtype=torch.bool, device="cpu")

    def bytes_of(span: _Span) -> torch.Tensor:
        each = span.tensor.itemsize
        stride = [step * each for step in span.tensor.stride()]
        return marks.as_strided((*span.tensor.shape, each), (*stride, 1), span.first - low.first)

    bytes_of(low).fill_(True)
    return bool(bytes_of(high).any())
