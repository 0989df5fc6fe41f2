"""Where the compiled parts are. cmake/install.cmake puts them there."""

import os
from pathlib import Path

import gradwire


def library() -> Path:
    """libgradwire: the file that $GRADWIRE_LIBRARY names, or else the package's own."""
    given = os.environ.get("GRADWIRE_LIBRARY")
    if not given:
        return _packaged("lib/libgradwire.so.0", ", or set GRADWIRE_LIBRARY to a libgradwire.so")
    if not os.path.isfile(given):
        raise FileNotFoundError(f"GRADWIRE_LIBRARY is {given}, which is not a file")
    return Path(given).absolute()


def program() -> Path:
    """The `gradwire` program: the one that belongs to $GRADWIRE_LIBRARY, or the package's own."""
    if os.environ.get("GRADWIRE_LIBRARY"):
        beside = library().parent.parent / "bin" / "gradwire"
        if beside.is_file():
            return beside
    return _packaged("bin/gradwire")


def _packaged(name: str, other_remedy: str = "") -> Path:
    # An editable installation has the sources in one directory, and what was built in another.
    places = [Path(directory, name).absolute() for directory in gradwire.__path__]
    for place in places:
        if place.is_file():
            return place
    raise FileNotFoundError(
        f"there is no {places[0]}: install the package with pip, which builds it{other_remedy}"
    )
