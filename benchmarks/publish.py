"""Makes the docs' tables, the plot and the README's headline from benchmarks/results.json."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean

import chat_tables
import cost_tables
import model_tables
import plot
from model_tables import headline_rows, with_engine
from tables import Report, table

ROOT = Path(__file__).parent.parent
PAGES = ("README.md", "docs/benchmarks.md")
BLOCK = re.compile(r"(<!-- results: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def machine(report: Report) -> str:
    found = report["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in found["versions"].items())
    return f"{found['threads']} cores of an {found['cpu']} with {found['vectors']}; {versions}."


def headline(report: Report) -> str:
    def spread(ratios: Iterable[float]) -> str:
        ordered = sorted(ratios)
        return f"{geometric_mean(ordered):.2f} ({ordered[0]:.2f} to {ordered[-1]:.2f})"

    def lead(rows: dict[str, Report], engine: str) -> str:
        return spread(row[engine]["over_fastest_peer"] for row in rows.values())

    floats, codes = headline_rows(report), with_engine(report, "tvmcast-int8")
    tasks, chats = report["pipelines"].values(), report["conversations"].values()
    tokens = [chat_tables.over_llama(row, "new") for row in report["generation"].values()]
    rows = (
        (
            f"{len(floats)} text, vision and speech cases in float32",
            "The fastest of Inductor, ONNX Runtime and OpenVINO",
            lead(floats, "tvmcast"),
        ),
        (
            f"{len(codes)} in int8, with no calibration",
            "The faster of ONNX Runtime and OpenVINO in int8",
            lead(codes, "tvmcast-int8"),
        ),
        (
            f"{len(tasks)} Hugging Face pipelines in float32",
            "Eager PyTorch",
            spread(row["float32"]["speed-up"] for row in tasks),
        ),
        ("New tokens of a dense model and a mixture", "llama.cpp in the same bits", spread(tokens)),
        (
            "Batches, second turns and long contexts, up to 1.7B weights",
            "llama.cpp in the same bits",
            spread(row[job]["speedup"] for row in chats for job in ("batch", "turn", "long")),
        ),
    )
    found, errors = report["machine"], report["four_bits"]
    shares = sorted(
        row[kind] / errors[name.replace("calibrated", "Q4_0")][kind]
        for name, row in errors.items()
        for kind in ("prose", "code")
        if name.endswith("calibrated")
    )
    return (
        f"On {found['threads']} cores with {found['vectors']}, with each peer at its best settings:"
        f"\n\n{table('Work | Against | Our speed over it: geometric mean, and range', rows)}\n\n"
        f"In 4 bits, a language model has {shares[0]:.0%} to {shares[-1]:.0%} of the error (KL "
        "divergence) of llama.cpp's Q4_0."
    )


BLOCKS = {
    block.__name__: block
    for block in (machine, headline, *model_tables.BLOCKS, *chat_tables.BLOCKS, *cost_tables.BLOCKS)
}


def published() -> dict[Path, str]:
    """What each file should hold."""
    report = json.loads((ROOT / "benchmarks/results.json").read_text())
    files = {ROOT / "docs/speed.svg": str(plot.draw(headline_rows(report)))}
    for page in map(ROOT.joinpath, PAGES):
        text = page.read_text()
        files[page] = BLOCK.sub(lambda at: f"{at[1]}{BLOCKS[at[2]](report)}\n{at[3]}", text)
    return files


if __name__ == "__main__":
    for path, text in published().items():
        path.write_text(text)
