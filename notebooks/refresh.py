"""Runs the notebooks, and stores their outputs without logs, timestamps or this machine's paths."""

import argparse
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import nbclient
import nbformat

HERE = Path(__file__).parent
_CELL_FILE = re.compile(r"/[\w/.-]*ipykernel_\d+/\d+\.py|(?<![\w.])\d{6,}\.py")
_PACKAGES = re.compile(r"/[\w/.-]*/site-packages/")


def executed(path: Path) -> str:
    notebook = nbformat.read(path, as_version=4)
    nbclient.NotebookClient(notebook, record_timing=False, coalesce_streams=True).execute()
    notebook.metadata.pop("widgets", None)
    notebook.metadata.pop("language_info", None)
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    return _PACKAGES.sub("", _CELL_FILE.sub("cell", nbformat.writes(notebook))) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, default=sorted(HERE.glob("*.ipynb")))
    parser.add_argument("--check", action="store_true", help="only run them, two at a time")
    options = parser.parse_args()
    # The times that a notebook shows mean something only if it ran alone.
    with ProcessPoolExecutor(2 if options.check else 1) as pool:
        for path, text in zip(options.paths, pool.map(executed, options.paths)):
            print(path.name, flush=True)
            if not options.check:
                path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
