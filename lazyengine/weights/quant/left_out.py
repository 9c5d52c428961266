"""The modules that a checkpoint's config.json says were left unquantised, for sizing it before the download.

A name that is not understood matches nothing. The size is then too small, which refuses no model that fits.
"""

from __future__ import annotations

from fnmatch import fnmatchcase
from typing import Any

from lazyengine.weights.checkpoint import quantization_settings

_KEYS = ("ignore", "ignored_layers", "exclude_modules", "modules_to_not_convert")


class LeftOut:
    """Holds a module's name, as in "model.layers.0.mlp.up_proj", if it or a module around it is listed."""

    def __init__(self, config: dict[str, Any]) -> None:
        lists = (settings.get(key) for settings in quantization_settings(config) for key in _KEYS)
        self._names = {_as_glob(str(name)) for names in lists if isinstance(names, list) for name in names}
        self._globs = [name for name in self._names if "*" in name]

    def __contains__(self, module: object) -> bool:
        steps = str(module).split(".")
        paths = [".".join(steps[:count]) for count in range(1, len(steps) + 1)]
        return any(
            path in self._names or any(fnmatchcase(path, glob) for glob in self._globs) for path in paths
        )


def _as_glob(name: str) -> str:
    """In the text model's own names. Of compressed-tensors' regexes it reads those that a glob can say."""
    if name.startswith("re:"):
        name = name.removeprefix("re:").removesuffix("$").replace(".*", "*").replace("\\.", ".")
    return name.replace("language_model.", "")
