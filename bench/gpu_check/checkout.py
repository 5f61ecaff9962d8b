"""Makes this checkout importable as `stagecut` without pip, which would want a package index."""

import os
import shutil
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def environment_for_checkout(folder):
    """Lays the package and its commands out in `folder`, as pyproject.toml would have them installed."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    library, commands = folder / "lib", folder / "bin"
    for package, source in sorted(project["tool"]["setuptools"]["package-dir"].items()):
        shutil.copytree(
            ROOT / source, library.joinpath(*package.split(".")), ignore=lambda *_: ["__pycache__"]
        )
    metadata = library / "stagecut.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: stagecut\nVersion: {project['project']['version']}\n")
    commands.mkdir()
    for name, target in project["project"]["scripts"].items():
        module, function = target.split(":")
        body = (
            f"from {module} import {function}\nif __name__ == '__main__':\n    raise SystemExit({function}())"
        )
        (commands / name).write_text(f"#!{sys.executable}\n{body}\n")
        (commands / name).chmod(0o755)

    def first_in(variable, *paths):
        return {variable: os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(variable)]))}

    return os.environ | first_in("PYTHONPATH", library, ROOT) | first_in("PATH", commands)
