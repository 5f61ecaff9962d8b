"""Which weights a saved run had trained, and so need their fp32 masters before it is loaded."""

import os
from pathlib import Path

from stagecut.runtime.checkpoint.folder import read_index, read_manifest
from stagecut.runtime.file_steps import gather_results
from stagecut.runtime.mesh import Mesh


def trained_in(folder: str | os.PathLike[str], mesh: Mesh) -> list[str]:
    """Collective. The parameters for which the checkpoint's optimizer has state."""

    def read() -> list[str]:
        saved = read_index(read_manifest(Path(folder)))["optimizer"] if mesh.rank == 0 else None
        return [name for name, entry in saved["parameters"].items() if entry["moments"]] if saved else []

    return gather_results(mesh, f"Nothing was loaded from {folder}.", read)[0]
