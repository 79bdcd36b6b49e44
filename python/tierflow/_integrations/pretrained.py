"""Streams a Hugging Face checkpoint into the tiers, through the loader of transformers."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tierflow._config.settings import Config
from tierflow._core import CheckpointError, ConfigError
from tierflow._integrations.model_files import ModelFiles
from tierflow._offload.building import Builder, Module
from tierflow._offload.capacity import expect
from tierflow._offload.members import join, settle
from tierflow._params.candidates import excluded_in
from tierflow._patching import during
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
    for option in ("device_map", "output_loading_info", "disable_mmap"):
        if kwargs.get(option):
            raise ConfigError(f"model_kwargs cannot hold {option}, since tierflow does the loading")
    may_mismatch = kwargs.pop("ignore_mismatched_sizes", False)
    kwargs.update(ignore_mismatched_sizes=True, output_loading_info=True, disable_mmap=False)

    member = join(settle(config, settings, None), origin=CPU)
    loader, files = _Loader(member), ModelFiles()
    try:
        with (
            loader.watching(),
            # Its threads would read far ahead, and every page of a mapped file would stay.
            _switched_on("HF_DEACTIVATE_ASYNC_LOAD"),
            during("safe_open", files.open),
        ):
            model, report = cls.from_pretrained(name, **kwargs)
        if report["mismatched_keys"] and not may_mismatch:
            key, saved, wanted = min(report["mismatched_keys"])
            raise CheckpointError(
                f"{files.holder_of(key) or name}: {key} has shape {tuple(saved)}, but the model's "
                f"configuration needs {tuple(wanted)}; use the config.json saved with this file"
            )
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

    _prefixes: dict[int, str] | None = None

    def name_of(self, module: Module, name: str) -> str:
        if self._prefixes is None:
            model = max(self.roots(), key=lambda root: sum(1 for _ in root.modules()))
            self._prefixes = {id(one): prefix for prefix, one in model.named_modules()}
            excluded_in([model], self.member.config, strict=True)
            expect(self.member, model)
        return f"{self._prefixes.get(id(module), '')}.{name}".lstrip(".")
