import os
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from traitlets.config import Config

NOTEBOOKS = sorted((Path(__file__).parents[2] / "examples").glob("*.ipynb"))

OFFLINE_PREAMBLE = """
import socket
import warnings

# PyG emits this warning when a notebook imports it before this package.
warnings.filterwarnings("ignore", "`torch.jit.script`")

def raise_offline_error(*args, **kwargs):
    raise OSError("A notebook must run offline")

socket.getaddrinfo = raise_offline_error
"""


def get_outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def test_five_notebooks_exist_and_are_small():
    assert len(NOTEBOOKS) == 5
    for path in NOTEBOOKS:
        assert path.stat().st_size < 150_000
        assert "site-packages" not in path.read_text(encoding="utf-8")


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
@pytest.mark.slow
def test_notebook_runs_offline_with_plots_and_no_warning(path, tmp_path, monkeypatch):
    if "NeighborLoader" in path.read_text(encoding="utf-8"):
        pytest.importorskip("torch_sparse")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    image_count = sum("image/png" in output.get("data", {}) for output in get_outputs(notebook))
    notebook.cells.insert(0, nbformat.v4.new_code_cell(OFFLINE_PREAMBLE))
    # The kernel's sockets have relative paths, so both ends need one working directory.
    monkeypatch.chdir(tmp_path)
    config = Config({"KernelManager": {"transport": "ipc"}} if os.name == "posix" else {})
    NotebookClient(notebook, timeout=600, config=config).execute()

    new_outputs = get_outputs(notebook)
    assert sum("image/png" in output.get("data", {}) for output in new_outputs) == image_count > 0
    assert [output.text for output in new_outputs if output.get("name") == "stderr"] == []
