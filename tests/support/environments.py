"""Virtual environments that hold links to some of this one's packages, and no others."""

import venv
from importlib.metadata import PackageNotFoundError, distribution

from packaging.requirements import Requirement


def with_dependencies(requirements, without=()):
    """Returns the installed distributions that pip would choose for these requirement lines."""
    found, seen, waiting = {}, set(), [(line, "") for line in requirements]
    while waiting:
        line, extra = waiting.pop()
        needed = Requirement(line)
        if needed.name in without or (
            needed.marker and not needed.marker.evaluate({"extra": extra})
        ):
            continue
        try:
            package = distribution(needed.name)
        except PackageNotFoundError:
            continue
        found[package.name] = package
        for wanted in {(package.name, each) for each in ("", *needed.extras)} - seen:
            seen.add(wanted)
            waiting += [(line, wanted[1]) for line in package.requires or ()]
    return list(found.values())


def linked_environment(folder, packages):
    """Returns the new environment's site-packages."""
    venv.create(folder)
    [site] = folder.glob("lib/*/site-packages")
    for package in packages:
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(package.locate_file(top))
    return site
