"""Which weights a saved run had trained, and so need their fp32 masters before it is loaded."""

import os
from pathlib import Path

from stagecut.runtime.checkpoint.folder import read_index, read_manifest
from stagecut.runtime.job.file_steps import gather_results
from stagecut.runtime.job.mesh import Mesh


def trained_in(folder: str | os.PathLike[str], mesh: Mesh) -> list[str]:
    """Collective. The parameters that had a master, or for which the checkpoint's optimizer has state."""

    def read() -> list[str]:
        manifest = read_manifest(Path(folder))
        index = read_index(manifest)
        optimized = index["optimizer"]["parameters"] if index["optimizer"] else {}
        names = [name for name, entry in optimized.items() if entry["moments"]]
        if manifest.choices.get("precision") == "bf16":
            wide = (key for key, entry in index["tensors"].items() if entry["dtype"] == "torch.float32")
            names += [key.removeprefix("model/") for key in wide if key.startswith("model/")]
        return names

    refused = f"Nothing was loaded from {folder}."
    return gather_results(mesh, refused, lambda: read() if mesh.rank == 0 else [])[0]
