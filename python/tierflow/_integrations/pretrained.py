"""Streams a Hugging Face checkpoint into the tiers, through the loader of transformers."""

import functools
import os
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from tierflow._checkpoint.stored import TYPES
from tierflow._config.settings import Config
from tierflow._core import CheckpointError, ConfigError
from tierflow._integrations.mapped_files import MOST_MAPPINGS, MappedFiles
from tierflow._integrations.model_files import ModelFiles
from tierflow._integrations.quantisers import Quantiser, check_device_map, freeze_wrappers
from tierflow._offload.building import Builder, Module
from tierflow._offload.capacity import expect
from tierflow._offload.members import join, settle
from tierflow._params.candidates import Candidate, excluded_in
from tierflow._params.foreign import is_from, is_quantised
from tierflow._params.formats import is_4bit, named_hidden_parts
from tierflow._patching import during
from tierflow._runtime.session import Member
from tierflow._runtime.sources import CPU


def from_pretrained(
    cls: Any,
    name: str | os.PathLike[str],
    *,
    config: Config | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Any:
    """`offload(cls.from_pretrained(name, **model_kwargs), ...)`, a few tensors at a time."""
    kwargs = dict(model_kwargs or {})
    device_map = kwargs.pop("device_map", None)
    for option in ("output_loading_info", "disable_mmap"):
        if kwargs.get(option):
            raise ConfigError(f"model_kwargs cannot hold {option}, since tierflow does the loading")
    may_mismatch = kwargs.pop("ignore_mismatched_sizes", False)
    kwargs.update(ignore_mismatched_sizes=True, output_loading_info=True, disable_mmap=False)

    member = join(settle(config, settings, None), origin=CPU)
    loader = _Loader(member)
    files = loader.files
    try:
        if device_map is not None:
            check_device_map(device_map, member.session.device)
        with (
            loader.watching(),
            # Its threads would read far ahead, and every page of a mapped file would stay.
            _switched_on("HF_DEACTIVATE_ASYNC_LOAD"),
            during("safe_open", files.open),
            during("get_hf_quantizer", loader.quantiser.choose),
            during("caching_allocator_warmup", lambda *_, **__: None),
        ):
            try:
                model, report = cls.from_pretrained(name, **kwargs)
            except NotImplementedError:  # It has tried to initialise packed bytes.
                loader.check_loaded(name)
                raise
        if report["mismatched_keys"] and not may_mismatch:
            key, saved, wanted = min(report["mismatched_keys"])
            raise CheckpointError(
                f"{files.holder_of(key) or name}: {key} has shape {tuple(saved)}, but the model's "
                f"configuration needs {tuple(wanted)}; use the config.json saved with this file"
            )
        loader.check_quantised(model, name, report["missing_keys"])
        freeze_wrappers(model)
        loader.finish([model])
    except BaseException:
        member.close()
        raise
    return model


@contextmanager
def _switched_on(variable: str) -> Iterator[None]:
    before, os.environ[variable] = os.environ.get(variable), "1"
    try:
        yield
    finally:
        del os.environ[variable]
        if before is not None:
            os.environ[variable] = before


class _Loader(Builder):
    """The model stands complete on the meta device when its first weight arrives."""

    def __init__(self, member: Member) -> None:
        super().__init__(member)
        self.quantiser = Quantiser(member.session.device)
        self._mapped = MappedFiles(member.session)
        self.files = ModelFiles(self._mapped)
        self._prefixes: dict[int, str] | None = None

    def adopt(self, candidates: list[Candidate]) -> None:
        places = [
            None
            if one.excluded or one.layout.dtype != one.values.dtype
            else self._mapped.place_of(one.values)
            for one in candidates
        ]
        everyone = self.member.session.ranks.gather([place is not None for place in places])
        for candidate, place, *found in zip(candidates, places, *everyone, strict=False):
            candidate.place = place if all(found) else None
        super().adopt(candidates)
        self._mapped.check_unchanged()

    def cost_bytes(self, tensor: torch.Tensor) -> int:
        """One that lies in its file takes no RAM, but a mapping, and so do its scales."""
        if self._mapped.holds(tensor):
            return self._batch_bytes * 4 // MOST_MAPPINGS
        return tensor.nbytes

    def finish(self, models: list[Module]) -> None:
        super().finish(models)
        for model in models:
            hidden = (one for _, one in named_hidden_parts(model))
            for tensor in (*model.parameters(), *model.buffers(), *hidden):
                if self._mapped.holds(tensor):  # It would follow the file, unchecked.
                    tensor.data = tensor.data.clone()

    def check_quantised(self, model: Module, name: object, missing: Iterable[str]) -> None:
        """A quantised layer has no sensible start of its own."""
        self._check_scales()
        # A payload that is labelled as floats would pass for a weight without its scales.
        bare = [
            f"{prefix}.weight.absmax"
            for prefix, layer in model.named_modules()
            if type(layer).__name__ == "Linear4bit" and not is_4bit(layer.weight)
        ]
        for key in sorted(missing) + bare if self.quantiser.chosen else ():
            prefix, _, own = key.removesuffix(".absmax").rpartition(".")
            layer = dict(model.named_modules()).get(prefix)
            if own != "bias" and (
                is_from(layer, "bitsandbytes") or (layer and is_quantised(layer))
            ):
                holder = self.files.nearest_holder(key) or name
                raise CheckpointError(
                    f"{holder} lacks {key}, which belongs to a quantised layer; get the files "
                    "again, or have quantization_config skip that layer"
                )

    def check_loaded(self, name: object) -> None:
        """For a load that has ended before its report."""
        if self.quantiser.chosen:
            named = (model := self._model()).named_parameters()
            missing = [key for key, one in named if not getattr(one, "_is_hf_initialized", False)]
            self.check_quantised(model, name, missing)

    def _model(self) -> Module:
        return max(self.roots(), key=lambda root: sum(1 for _ in root.modules()))

    def name_of(self, module: Module, name: str) -> str:
        if self._prefixes is None:
            model = self._model()
            self._prefixes = {id(one): prefix for prefix, one in model.named_modules()}
            excluded_in([model], self.member.config, strict=True)
            self._check_scales()
            stored = {(TYPES.get(one.dtype), one.shape) for one in self.files.entries.values()}
            expect(self.member, model, foresee=functools.partial(self._foresee, model, stored))
        return f"{self._prefixes.get(id(module), '')}.{name}".lstrip(".")

    def _check_scales(self) -> None:
        if self.quantiser.chosen is not None and self.quantiser.chosen.pre_quantized:
            self.files.check_scales(self.quantiser.method)

    def _foresee(self, model: Module, stored: Container[object], one: Candidate) -> Candidate:
        is_stored = (one.layout.dtype, one.layout.shape) in stored
        if (size_bytes := self.quantiser.packed_bytes(model, one.name, one.values)) is not None:
            one = Candidate.of_packed(
                one.name, torch.empty(size_bytes, dtype=torch.uint8, device="meta")
            )
            is_stored = self.quantiser.chosen.pre_quantized
        if is_stored and (path := self._mapped.any_path()) is not None:
            one.place = path, 0
        return one
