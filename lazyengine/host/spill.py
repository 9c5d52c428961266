"""A file on disk for weights that memory cannot hold. The kernel keeps what it can of it cached."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path

from huggingface_hub import constants


def find_folder(size: int, mounts: Path = Path("/proc/mounts")) -> Path | None:
    """The temporary folder or else the Hub's cache, if it is on a disk and has that much room."""
    for folder in (Path(tempfile.gettempdir()), Path(constants.HF_HOME)):
        usable = folder.is_dir() and os.access(folder, os.W_OK) and not _is_in_memory(folder, mounts)
        if usable and shutil.disk_usage(folder).free >= size:
            return folder
    return None


def _is_in_memory(folder: Path, mounts: Path) -> bool:
    kinds = {Path(line.split()[1]): line.split()[2] for line in mounts.read_text().splitlines()}
    folder = folder.resolve()
    return next((kinds[p] for p in (folder, *folder.parents) if p in kinds), "") in ("tmpfs", "ramfs")
