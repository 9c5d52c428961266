"""A Space's requirements.txt and front matter, and the pins in them that rule the engine out."""

from __future__ import annotations

import codecs
import contextlib
import importlib.metadata
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote

from huggingface_hub import RepoCard
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

# Where a Space's front matter names none, the Hub gives it this Python.
_DEFAULT_PYTHON = "3.10"
_DEFAULT_PYTHONS_WHEEL = re.compile(r"^[^#]*-cp310-(?:cp310|none)-")
_INCLUDE = re.compile(r"\s*(?:-r|-c|--requirement|--constraint)[\s=]*([^\s#]+)")
_URL = re.compile(r"\s*(?:-e\s+)?(?:(?P<name>[\w.\[\],-]+)\s*@\s*)?(?P<url>[\w+]+://\S+)(?P<rest>.*)")
_VERSION = r"v?(?P<version>\d+(?:\.\d+)+)"
# Where a URL names its project, and perhaps a release of it.
_PROJECT_IN_URL = [
    re.compile(rf"/(?P<project>[\w.]+)-{_VERSION}[^/]*\.whl(?:[#?]|$)"),
    re.compile(rf"/(?P<project>[\w.-]+)/archive/(?:refs/tags/)?(?:{_VERSION})?"),
    re.compile(rf"^git\+\w+://[^/]+/[^@#]*?(?P<project>[\w.-]+?)(?:\.git)?/?(?:@(?:{_VERSION})?|#|$)"),
]
# The first releases of popular libraries that allow the engine's torch and transformers.
_COMPANIONS = ("torchvision>=0.23", "torchaudio>=2.8", "sentence-transformers>=5.2")


class SpacePins:
    """What a folder has pinned, which may be nothing. Raises ValueError for a file that cannot be read.

    Attributes:
        lines: Those of its requirements.txt.
        readme: The lines of its README.md.
        card: Their front matter.
        python: The Space's version of Python.
    """

    def __init__(self, folder: Path, new_python: str) -> None:
        """``new_python`` is what the folder will get if it names none, and no wheel rules that out."""
        self.lines = _read_lines(folder / "requirements.txt")
        self.readme = _read_lines(folder / "README.md")
        self.card = _read_card(self.readme, folder / "README.md")
        every_line = list(_with_includes(folder / "requirements.txt", set()))
        is_bound = any(map(_DEFAULT_PYTHONS_WHEEL.search, every_line))
        python = self.card.get("python_version") or (_DEFAULT_PYTHON if is_bound else new_python)
        # YAML reads an unquoted 3.10 as 3.1.
        self.python = "3.10" if python == 3.1 else str(python).strip()
        # A file of constraints installs nothing, so included files count only against the engine.
        self._own_pins = list(self._parse(self.lines))
        self._pins = list(self._parse(map(_url_as_pin, every_line)))

    def conflicts(self, engine: importlib.metadata.Distribution) -> list[str]:
        """A sentence for each pin that leaves no version which the engine can use."""
        needs = list(self._parse([*(engine.requires or ()), *_COMPANIONS]))
        found = [f"{pin} in requirements.txt: the engine needs {need}" for pin, need in self._clashes(needs)]
        gradio = next(need.specifier for need in needs if need.name == "gradio")
        python = SpecifierSet(engine.metadata["Requires-Python"])
        for key, version, allowed in (
            ("sdk_version", self.card.get("sdk_version"), gradio),
            ("python_version", self.python, python),
        ):
            if version is not None and _series(version).is_disjoint(allowed):
                found.append(f"{key}: {version} in README.md: the engine needs {allowed}")
        if (sdk := self.card.get("sdk", "gradio")) != "gradio":
            found.append(f"sdk: {sdk} in README.md: ZeroGPU needs gradio")
        return found

    def doubts(self, engine: importlib.metadata.Distribution) -> Iterator[str]:
        """Pins that clash with a library of the engine's, as installed here. Another release may differ."""
        wanted = {canonicalize_name(need.name) for need in self._parse(engine.requires or ())}
        wanted -= {canonicalize_name(pin.name) for pin in self._pins if _is_exact(pin)}
        for name in sorted(wanted):
            for library in list(importlib.metadata.distributions(name=name))[:1]:
                for pin, need in self._clashes(self._parse(library.requires or ())):
                    yield f"{pin} in requirements.txt may not install: {name} {library.version} needs {need}."

    def names(self, project: str) -> bool:
        return any(canonicalize_name(pin.name) == project for pin in self._own_pins)

    def lacks(self, line: str) -> bool:
        """Whether requirements.txt leaves open something that ``line`` settles."""
        if line in map(str.strip, self.lines):
            return False
        needs = list(self._parse([line]))
        if not needs or needs[0].url:
            return True
        pairs = _pairs(self._own_pins, needs)
        return not any(pin.url or pin.specifier.is_subset(need.specifier) for pin, need in pairs)

    def readme_with(self, keys: dict[str, str]) -> list[str] | None:
        """Its lines, with new keys in the front matter. None if lines at its end would not add just those."""
        start = next(number for number, line in enumerate(self.readme) if line.strip()) + 1
        ends = (
            number for number, line in enumerate(self.readme) if number >= start and line.rstrip() == "---"
        )
        end = next(ends, start)
        if any(line.partition(":")[0] in keys for line in self.readme[start:end]):  # without a value
            return None
        lines = [*self.readme[:end], *as_yaml(keys), *self.readme[end:]]
        with contextlib.suppress(ValueError):
            if _read_card(lines, Path()) == self.card | keys:
                return lines
        return None

    def _clashes(self, needs: Iterable[Requirement]) -> list[tuple[Requirement, Requirement]]:
        pairs = _pairs(self._pins, needs)
        return [(pin, need) for pin, need in pairs if pin.specifier.is_disjoint(need.specifier)]

    def _parse(self, lines: Iterable[str]) -> Iterator[Requirement]:
        """The requirements that apply on the Space. pip's options and bare URLs name no version."""
        space = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix", "extra": ""}
        space["python_version"] = ".".join(self.python.split(".")[:2])
        for line in "\n".join(lines).replace("\\\n", "").splitlines():
            try:
                requirement = Requirement(re.split(r"\s+(?:#|--)", line.strip())[0])
            except InvalidRequirement:
                continue
            if requirement.marker is None or requirement.marker.evaluate(space):
                requirement.marker = None
                yield requirement


def as_yaml(keys: dict[str, str]) -> list[str]:
    """A version is quoted, or it would be a number."""
    return [f"{key}: {value if value.isalpha() else json.dumps(value)}" for key, value in keys.items()]


def _pairs(
    pins: list[Requirement], needs: Iterable[Requirement]
) -> Iterator[tuple[Requirement, Requirement]]:
    for need in needs:
        for pin in pins:
            if canonicalize_name(pin.name) == canonicalize_name(need.name):
                yield pin, need


def project_at_url(line: str) -> str | None:
    """The project that a line of requirements installs from a URL, if it does and the URL says."""
    return (found := _read_url(line)) and canonicalize_name(found[0].partition("[")[0])


def _url_as_pin(line: str) -> str:
    project, version, rest = _read_url(line) or (None, None, None)
    return f"{project}=={version}{rest}" if version else line


def _read_url(line: str) -> tuple[str, str | None, str] | None:
    """A line's project, its version and all that follows its URL."""
    if not (whole := _URL.fullmatch(line)):
        return None
    matches = (pattern.search(unquote(whole["url"])) for pattern in _PROJECT_IN_URL)
    parts = next((match.groupdict() for match in matches if match), {})
    options = dict(parse_qsl(whole["url"].partition("#")[2]))
    # One repository may hold several projects.
    project = whole["name"] or options.get("egg") or options.get("subdirectory") or parts.get("project")
    return (project, parts.get("version"), whole["rest"]) if project else None


def _is_exact(pin: Requirement) -> bool:
    return any(clause.operator == "==" for clause in pin.specifier)


def _series(version: object) -> SpecifierSet:
    """The releases that a version in the front matter may mean. Any, if it is no plain number."""
    try:
        return SpecifierSet(f"=={version}.*")
    except InvalidSpecifier:
        return SpecifierSet()


def _read_lines(file: Path) -> list[str]:
    data = file.read_bytes() if file.exists() else b""
    # PowerShell's `pip freeze >` writes UTF-16.
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding).splitlines()
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} cannot be read ({error}). Save it as UTF-8.") from None


def _with_includes(file: Path, seen: set[Path]) -> Iterator[str]:
    """The lines of a requirements file, and of those that it names."""
    seen.add(file.resolve())
    for line in _read_lines(file):
        if not (include := _INCLUDE.match(line)):
            yield line
        elif (other := file.parent / include[1]).is_file() and other.resolve() not in seen:
            yield from _with_includes(other, seen)


def _read_card(lines: list[str], readme: Path) -> dict[str, Any]:
    text = "\n".join(lines) + "\n"
    if not text.lstrip().startswith("---"):
        return {}
    try:
        return RepoCard(text, ignore_metadata_errors=True).data.to_dict()
    except Exception as error:  # the YAML parser's own
        cause = " ".join(str(error).split())
        raise ValueError(f"The front matter of {readme} cannot be read ({cause}). Mend it.") from None
