"""Copies the licences of conda packages into a directory, for scripts/wheel.

Usage: wheel_licenses.py DIRECTORY RECORD..., where a record is a file of a conda-meta directory.
"""

import json
import shutil
import sys
from pathlib import Path

INTRODUCTION = """\
The libraries in gradwire.libs, and the CUDA runtime in libgradwire-cuda.so, come from these
conda-forge packages. Each package's recipe names its source. A package's licence is in the
directory of its name; SQLite is in the public domain, and the GPL's text is in that of nettle.

The libraries' code is unchanged. Their file names, symbols and symbol versions have been renamed,
by make_private in Gradwire's scripts/wheel, which does the same for a library that replaces one.

"""


def main(directory: Path, records: list[Path]) -> None:
    lines = []
    for record in records:
        package = json.loads(record.read_text())
        if not any(".so" in name or name.endswith(".a") for name in package["files"]):
            continue
        unpacked = Path(package["extracted_package_dir"])
        places = [unpacked / "info/licenses", unpacked / "share/licenses"]
        places = [place for place in places if place.is_dir()]
        if not places and package["name"] != "libsqlite":
            sys.exit(f"the package {package['name']} holds no licence")
        for place in places:
            shutil.copytree(place, directory / package["name"], dirs_exist_ok=True)
        lines.append("{name} {version} ({build}): {license}\n".format_map(package))
    (directory / "README").write_text(INTRODUCTION + "".join(lines))


if __name__ == "__main__":
    main(Path(sys.argv[1]), [Path(name) for name in sys.argv[2:]])
