"""The integer tiers' artifact sizes, and how well policies that are fitted from int4 hold."""

import argparse
import tempfile
import time
from pathlib import Path

import models
import results
import torch

import tvmcast

SEEN, UNSEEN, BUDGETS = 4, 20, (3e-2, 1e-2)


def sizes(case: models.Case) -> dict[str, float]:
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        for precision in ("float32", "int8", "int4"):
            path = Path(folder, precision)
            tvmcast.compile(case.model, case.args, precision=precision).save(path)
            found[precision] = path.stat().st_size / 1e6
    return found


def fit(case: models.Case, budget: float) -> dict[str, float]:
    inputs, start = [*case.others, case.args], time.perf_counter()
    policy = tvmcast.fit_policy(case.model, inputs[:SEEN], budget, "int4")
    seconds = time.perf_counter() - start
    fast = tvmcast.compile(case.model, case.args, precision=policy)
    size = sum(weight.nbytes for weight in case.model.parameters())
    return {
        "seen": policy.trials[-1].error,
        "unseen": max(models.relative_error(fast(*x), case.model(*x)) for x in inputs[-UNSEEN:]),
        "share of the weights": policy.trials[-1].weight_bytes / size,
        "seconds": seconds,
    }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["minilm-128"], help="any that run in int8")
    for name in parser.parse_args().cases:
        case = models.QUANTISED[f"int8-{name}"]()
        results.record("sizes", name, sizes(case))
        results.record("fits", name, {str(budget): fit(case, budget) for budget in BUDGETS})


if __name__ == "__main__":
    main()
