"""The tables of models that give their result in one call."""

from statistics import geometric_mean, median

from tables import Report, cell, columns, mean_over, table

PEERS = {"inductor": "Inductor", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
SLOW_OP = 0.8


def with_engine(report: Report, engine: str) -> dict[str, Report]:
    return {name: row for name, row in report["models"].items() if engine in row}


def headline_rows(report: Report) -> dict[str, Report]:
    return with_engine(report, "openvino")


def share_of_limit(ours: Report) -> float:
    streaming = ours["streamed_bytes"] / ours.get("peak_bytes_per_second", 1)
    return 1e3 * max(ours["flops"] / ours["peak_flops"], streaming) / ours["milliseconds"]


def float32(report: Report) -> str:
    rows = headline_rows(report)
    speeds = table(
        f"Model | Eager, ms | {' | '.join(PEERS.values())} | tvmcast | Over peer | Of limit",
        (
            (
                name,
                cell(row, "eager", milliseconds=".1f"),
                *(cell(row, engine, speedup=".2f") for engine in (*PEERS, "tvmcast")),
                cell(row, "tvmcast", over_fastest_peer=".2f"),
                f"{share_of_limit(row['tvmcast']):.0%}",
            )
            for name, row in rows.items()
        ),
    )
    peak = median(row["tvmcast"]["peak_flops"] for row in rows.values()) / 1e9
    return (
        f"{speeds}\n\nThe geometric means are {mean_over(rows, 'tvmcast', 'speedup'):.2f} over "
        f"eager and {mean_over(rows, 'tvmcast', 'over_fastest_peer'):.2f} over the fastest peer. "
        f"The peak was {peak:.0f} GFLOP/s."
    )


def costs(report: Report) -> str:
    return table(
        "Model | Error | Largest of the peers' | Compile, s | Inductor, s | Peak, MB | Weights, MB",
        (
            (
                name,
                cell(row, "tvmcast", error=".1e"),
                f"{max(row[peer].get('error', 0) for peer in PEERS):.1e}",
                *(cell(row, engine, compile_seconds=".1f") for engine in ("tvmcast", "inductor")),
                *(f"{row['tvmcast'][key] / 1e6:.0f}" for key in ("peak_bytes", "weight_bytes")),
            )
            for name, row in headline_rows(report).items()
        ),
    )


def halves(report: Report) -> str:
    engines = ("tvmcast-fp16", "openvino-fp16", "tvmcast-bf16", "openvino-bf16", "autocast-bf16")
    return table(
        "Model | tvmcast fp16 | OpenVINO fp16 | tvmcast bf16 | OpenVINO bf16 | Autocast bf16",
        (
            (name, *(cell(row, engine, speedup=".2f", error=".1e") for engine in engines))
            for name, row in with_engine(report, engines[0]).items()
        ),
    )


def integers(report: Report) -> str:
    rows, peers = with_engine(report, "tvmcast-int8"), ("onnxruntime-int8", "openvino-int8")
    ours = [f"tvmcast-{way}int{bits}" for bits in (8, 4) for way in ("", "calibrated-")]
    speeds = table(
        "Model | Eager, ms | ONNX Runtime int8 | OpenVINO int8 | tvmcast int8 | tvmcast int4"
        " | int8 over peer",
        (
            (
                name.removeprefix("int8-"),
                cell(row, "eager", milliseconds=".1f"),
                *(cell(row, engine, speedup=".2f") for engine in (*peers, *ours[::2])),
                cell(row, "tvmcast-int8", over_fastest_peer=".2f"),
            )
            for name, row in rows.items()
        ),
    )
    errors = table(
        "Error | ONNX Runtime int8 | OpenVINO int8 | tvmcast int8 | Calibrated | tvmcast int4"
        " | Calibrated",
        (
            (name.removeprefix("int8-"), *(cell(row, x, error=".3f") for x in (*peers, *ours)))
            for name, row in rows.items()
        ),
    )
    mean = mean_over(rows, "tvmcast-int8", "over_fastest_peer")
    return f"{speeds}\n\nThe geometric mean over the faster peer is {mean:.2f}.\n\n{errors}"


def entrances(report: Report) -> str:
    engines = ("inductor", "tvmcast", "tvmcast-device", "tvmcast-dynamo", "tvmcast-frozen")
    return table(
        "Model | Eager, ms | Inductor | `tvmcast.compile` | Device | torch.compile | Frozen",
        (
            (
                name,
                cell(row, "eager", milliseconds=".1f"),
                *(cell(row, engine, speedup=".2f") for engine in engines),
            )
            for name, row in with_engine(report, "tvmcast-device").items()
        ),
    )


def ops(report: Report) -> str:
    ratios = {name: row["speedup"] for name, row in report["ops"].items()}
    slowest = sorted((name for name in ratios if ratios[name] < SLOW_OP), key=ratios.get)
    listed = "; ".join(f"{name} {ratios[name]:.2f}" for name in slowest)
    return (
        f"Over {len(ratios)} cases, the geometric mean of our speed over eager's is "
        f"{geometric_mean(ratios.values()):.2f}. These are below {SLOW_OP}: {listed or 'none'}."
    )


def pipelines(report: Report) -> str:
    rows, tiers = report["pipelines"], ("float32", "int8")
    speeds = table(
        "Task | float32 | int8 | Graphs | Of 50 float32 answers, as eager's",
        (
            (
                name,
                *(f"{row[tier]['speed-up']:.2f}" for tier in tiers),
                max(row[tier]["graphs"] for tier in tiers),
                row["float32"]["agree"],
            )
            for name, row in rows.items()
        ),
    )
    means = (f"{mean_over(rows, tier, 'speed-up'):.2f}" for tier in tiers)
    return f"{speeds}\n\nThe geometric means are {' and '.join(means)}."


def embeddings(report: Report) -> str:
    formats = {
        "Texts a second": ("texts a second", ".0f"),
        "Our speed over it": ("tvmcast's speed over it", ".2f"),
        "Mean cosine": ("mean cosine", ".4f"),
    }
    return columns("Engine", report["embeddings"], formats)


def onnx(report: Report) -> str:
    formats = {
        "Over ONNX Runtime": ("over ONNX Runtime", ".2f"),
        "Over ours from PyTorch": ("over from PyTorch", ".2f"),
        "Error against ONNX Runtime": ("error", ".0e"),
    }
    return columns("Model and exporter", report["onnx"], formats)


def fits(report: Report) -> str:
    sizes = {f"{tier} artifact, MB": (tier, ".1f") for tier in ("float32", "int8", "int4")}
    fitted = {
        f"{name}, {budget}": figures
        for name, row in report["fits"].items()
        for budget, figures in row.items()
    }
    formats = {
        "Error on other inputs": ("unseen", ".4f"),
        "Size of the weights": ("share of the weights", ".0%"),
        "Fitting, s": ("seconds", ".0f"),
    }
    tables = columns("Model", report["sizes"], sizes), columns("Model and budget", fitted, formats)
    return "\n\n".join(tables)


BLOCKS = float32, costs, halves, integers, entrances, ops, pipelines, embeddings, onnx, fits
