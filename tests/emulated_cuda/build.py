"""Compiles native/ against the installed torch, once for each version of either."""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

_SOURCES = Path(__file__).with_name("native")


def torch_folder():
    return Path(importlib.util.find_spec("torch").origin).parent


def library_path():
    torch = torch_folder()
    key = hashlib.sha256(f"{torch} {importlib.metadata.version('torch')}".encode())
    for source in sorted(_SOURCES.iterdir()):
        key.update(source.read_bytes())
    library = _cache() / f"{key.hexdigest()[:16]}.so"
    with open(library.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            _compile(torch, library.with_suffix(".part"))
            library.with_suffix(".part").rename(library)
    return library


def _cache():
    folder = Path(tempfile.gettempdir(), f"stagecut-emulated-cuda-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise RuntimeError(f"{folder} belongs to another user. Set TMPDIR to a folder of your own.")
    return folder


def _compile(torch, output):
    if not shutil.which("g++"):
        raise RuntimeError("The emulated CUDA device is compiled on first use. Install g++.")
    options = ["-std=c++20", "-O1", "-shared", "-fPIC", "-isystem", torch / "include"]
    linking = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch_cpu", "-lc10"]
    subprocess.run(["g++", *options, _SOURCES / "library.cpp", "-o", output, *linking], check=True)
