"""The tables of training, and of costs other than a model's steady speed."""

from tables import Report, columns, table

MACHINES, GIGABITS = (2, 4, 16), (1, 10)


def finetuning(report: Report) -> str:
    formats = {
        "Steps": ("steps", "d"),
        "Graphs": ("graphs", "d"),
        "In the second epoch": ("late graphs", "d"),
        "Fallbacks": ("fallbacks", "d"),
        "Largest difference in loss": ("loss difference", ".0e"),
        "From a cold cache, s": ("tvmcast, s", ".0f"),
        "Eager, s": ("eager, s", ".0f"),
        "Warm speed over eager's": ("warm speed-up", ".2f"),
    }
    return columns("Model", report["finetuning"], formats)


def small_training(report: Report) -> str:
    formats = {
        "Speed over eager's": ("speedup", ".2f"),
        "A step, ms": ("ms", ".0f"),
        "Graphs": ("graphs", "d"),
        "Fallbacks": ("fallbacks", "d"),
    }
    return columns("Model", report["small_training"], formats)


def scaling(report: Report) -> str:
    (found,) = report["scaling"].values()

    def gain(machines: int, gigabits: int) -> str:
        # In a ring, each machine sends and receives all but its own share twice.
        wire = 2 * (machines - 1) / machines * found["mb"] * 8e-3 / gigabits
        return f"{machines * found['alone, s'] / (found['under DDP, s'] + wire):.1f}"

    estimates = table(
        " | ".join(["Network", *(f"{count} machines" for count in MACHINES)]),
        ((f"{rate} Gbit/s", *(gain(count, rate) for count in MACHINES)) for rate in GIGABITS),
    )
    measured = (
        "A step takes {alone, s:.2f} s alone and {under DDP, s:.2f} s under DDP. Summing its "
        "{mb:.0f} MB of gradients over loopback takes {loopback, s:.2f} s."
    )
    return f"{measured.format_map(found)}\n\n{estimates}"


def compiles(report: Report) -> str:
    found = report["compiles"]
    return table(" | ".join(found), [[f"{row['seconds']:.1f} s" for row in found.values()]])


def overheads(report: Report) -> str:
    found = report["overheads"]
    stored, device = found["artifacts"], found["device"]

    def each(figure: str, form: str, *topics: str) -> str:
        return ", ".join(format(found[topic][figure], form) for topic in topics)

    rows = {
        "First result with a cold disk cache, a warm one, and the imports done too, s": each(
            "seconds", ".1f", "tvmcast, cold", "tvmcast, warm", "tvmcast, warm, imports done"
        ),
        "Inductor's, cold and warm, s": each("seconds", ".1f", "inductor, cold", "inductor, warm"),
        "A dynamic build's speed over a static one's, by batch and length": "; ".join(
            f"{shape}: {ratio:.2f}" for shape, ratio in found["dynamic over static"].items()
        ),
        "A bundle, from process start to first result, s": each(
            "seconds to a bundle's first result", ".2f", "artifacts"
        ),
        "Its peak memory, and eager's, MB": (
            f"{stored['bundle peak MB']:.0f}, {found['eager']['peak_mb']:.0f}"
        ),
        "Its size beside its artifact, MB": f"{stored['bundle MB beside the artifact']:.0f}",
        "Recording an op on the device, µs": f"{device['microseconds to record an op']:.0f}",
        "The model's own Python, as a share of the compiled model's time": each(
            "the model's own Python", ".0%", "MiniLM"
        ),
        "Memory after 100 and 1,000 training steps of a small GPT-2, MB": (
            f"{device['MB after 100 steps']:.0f}, {device['MB after 1,000 steps']:.0f}"
        ),
        "Attention's forward and backward pass at 5,120 tokens, and eager's, MB": each(
            "added_mb", ".0f", "attention, tvmcast", "attention, eager"
        ),
        "Compiling 6 and 60 Llama blocks, s": each("seconds", ".1f", "6 layers", "60 layers"),
        "The memory that those add, MB": each("added_mb", ".0f", "6 layers", "60 layers"),
    }
    return table("Cost | Figure", rows.items())


BLOCKS = finetuning, small_training, scaling, compiles, overheads
