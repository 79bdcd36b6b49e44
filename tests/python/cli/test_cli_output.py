import errno
import os
import re
import tempfile
from pathlib import Path

import pytest

from tierflow.cli.errors import CommandError
from tierflow.cli.train import output


def write(folder):
    (folder / "config.json").write_text("trained")


def rescued(error):
    return Path(re.search(r"is in (\S+) instead", str(error.value))[1])


def test_checking_creates_nothing_and_saving_creates_parents(tmp_path):
    folder = tmp_path / "runs" / "first"
    output.check(folder)
    assert list(tmp_path.iterdir()) == []
    output.save(folder, write)
    assert (folder / "config.json").read_text() == "trained"


def test_a_file_in_the_way_is_refused(tmp_path):
    (tmp_path / "notes").write_text("mine")
    for folder in (tmp_path / "notes", tmp_path / "notes" / "run"):
        with pytest.raises(CommandError, match="notes is not a folder"):
            output.check(folder)


def test_a_read_only_folder_is_refused(tmp_path, monkeypatch):
    # Permission bits would not stop root.
    def refuse(_):
        raise output.CheckpointError(os.strerror(errno.EROFS))

    monkeypatch.setattr(output, "check_checkpoint_path", refuse)
    with pytest.raises(CommandError, match=r"cannot write to .*Read-only file system"):
        output.check(tmp_path / "run")


def test_a_disk_too_small_for_the_model_is_refused(tmp_path):
    with pytest.raises(CommandError, match=r"takes 1,073,741,824\.0 MiB, but .* MiB free"):
        output.check(tmp_path / "run", needed_bytes=2**50)


def test_files_that_appear_during_the_run_survive_and_so_does_the_run(tmp_path):
    folder = tmp_path / "run"
    folder.mkdir()
    (folder / "config.json").write_text("mine")
    with pytest.raises(CommandError, match="files appeared") as error:
        output.save(folder, write)
    assert (folder / "config.json").read_text() == "mine"
    assert (rescued(error) / "config.json").read_text() == "trained"


def test_a_disk_that_filled_up_sends_the_run_to_the_temporary_folder(tmp_path, monkeypatch):
    full, spare = tmp_path / "full", tmp_path / "spare"
    spare.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(spare))

    def write_unless_full(folder):
        if folder.is_relative_to(full):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(folder)

    with pytest.raises(CommandError, match="No space left") as error:
        output.save(full / "run", write_unless_full)
    assert rescued(error).parent == spare
    assert (rescued(error) / "config.json").read_text() == "trained"
    assert [path.name for path in full.iterdir()] == ["run"]
