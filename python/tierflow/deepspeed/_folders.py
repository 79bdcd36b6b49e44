"""DeepSpeed's way to keep checkpoints: a folder for each tag, and the file `latest`."""

from pathlib import Path

from tierflow._checkpoint.files import replace
from tierflow._core import CheckpointError

_LATEST = "latest"


def folder_of(root: Path, tag: str) -> Path:
    if tag.strip() != tag or tag in ("", _LATEST):
        raise CheckpointError(f"{tag!r} cannot be a tag; leave the tag out for the default")
    return root / tag


def set_latest(root: Path, tag: str) -> None:
    replace(root / _LATEST, lambda file: file.write(tag.encode()))


def latest(root: Path) -> str | None:
    try:
        tag = (root / _LATEST).read_text(encoding="utf-8-sig").strip()
    except FileNotFoundError:
        return None
    except (OSError, UnicodeDecodeError) as error:
        raise CheckpointError(f"cannot read {root / _LATEST}: {error}; pass tag=") from None
    if not tag:
        raise CheckpointError(f"{root / _LATEST} is empty; pass tag=")
    return tag


def refuse_deepspeed_files(folder: Path) -> None:
    if any(folder.glob("*_model_states.pt")):
        raise CheckpointError(
            f"{folder} was written by DeepSpeed; turn it into weights with the zero_to_fp32.py "
            "beside it, load those into the model, and save to another folder"
        )
