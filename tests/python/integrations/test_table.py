"""What tierflow changes in other libraries: the targets, and when the changes are there."""

import gc
import importlib
import re
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

import tierflow
from tierflow import _patching
from tierflow._integrations.table import TABLE
from tierflow._patching import Patch

PATCHES = [row for row in TABLE if isinstance(row, Patch)]
ROOT = Path(__file__).parents[3]
LIBRARY = """
__version__ = "7.1"

class Tool:
    def run(self, model):
        return self._inner(model)

    def _inner(self, model):
        return "stock"
"""


@pytest.mark.parametrize("row", PATCHES, ids=lambda row: row.name)
def test_each_target_is_as_its_wrapper_expects(row):
    pytest.importorskip(row.module)
    assert row.fault() is None
    assert Patch(row.module, row.entry or row.name, "").fault() is None


def test_the_manual_lists_each_row():
    manual = (ROOT / "docs/trainers.md").read_text().partition("## What tierflow changes")[2]
    assert [row.name for row in TABLE if row.name.rpartition(".")[2] not in manual] == []


def test_private_names_of_pytorch_stand_in_one_file():
    private = re.compile(r"\btorch(\.[a-zA-Z]\w*)*\._[a-zA-Z]|^from torch\S* import .*\b_\w", re.M)
    files = (ROOT / "python/tierflow").rglob("*.py")
    assert [file.name for file in files if private.search(file.read_text())] == ["_torch.py"]


@pytest.fixture
def library(tmp_path, monkeypatch):
    """A library that is not imported yet, and a table of which no other test's model has a hold."""
    gc.collect()
    (tmp_path / "a_library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(_patching, "_table", list(TABLE))
    monkeypatch.setattr(_patching, "_applied", ExitStack())
    monkeypatch.setattr(_patching, "_holders", 0)
    yield lambda: importlib.import_module("a_library")
    sys.modules.pop("a_library", None)


def add_row(name, parameters):
    row = Patch("a_library", name, parameters, lambda *_: "ours", entry="Tool.run")
    _patching._table.append(row)


def offloaded():
    return tierflow.offload(torch.nn.Linear(4, 4), device="cpu", host_memory="8MiB")


def global_state():
    return (
        list(sys.meta_path),
        torch.nn.parallel.DistributedDataParallel.__init__,
        dict(sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks),
        dict(torch.nn.modules.module._global_module_registration_hooks),
        list(torch.utils._foreach_utils._foreach_supported_types),
    )


@pytest.mark.parametrize("imported_first", [True, False])
@pytest.mark.parametrize("end", [tierflow.close, tierflow.unwrap, lambda model: None])
def test_changes_last_as_long_as_any_offloaded_model(library, imported_first, end):
    add_row("Tool._inner", "self model")
    if imported_first:
        library()
    before = global_state()
    models = [offloaded(), offloaded()]
    for _ in range(2):
        assert library().Tool().run(None) == "ours"
        end(models.pop())
        gc.collect()
    assert library().Tool().run(None) == "stock"
    assert global_state() == before


@pytest.mark.parametrize(("name", "parameters"), [("_inner", "self net"), ("_renamed", "self")])
def test_a_changed_target_raises_only_for_offloaded_models(library, name, parameters):
    add_row(f"Tool.{name}", parameters)
    model, tool = offloaded(), library().Tool()
    assert tool.run(torch.nn.Linear(1, 1)) == "stock"
    with pytest.raises(tierflow.UsageError, match=rf"a_library 7\.1 .*Tool\.{name}"):
        tool.run(model)
    tierflow.close(model)


def test_another_librarys_wrapper_around_ours_stays(library):
    add_row("Tool._inner", "self model")
    model, kind = offloaded(), library().Tool
    ours = kind._inner
    kind._inner = lambda *args: "theirs, " + ours(*args)
    tierflow.close(model)
    assert kind().run(None) == "theirs, stock"


def test_compiled_autograd_works_beside_an_offloaded_model():
    model, plain = offloaded(), torch.nn.Linear(8, 8)
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda x: plain(x).sum().backward(), backend="aot_eager")(torch.ones(2, 8))
    assert torch.equal(plain.bias.grad, torch.full((8,), 2.0))
    tierflow.close(model)
