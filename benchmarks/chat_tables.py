"""The tables of models that generate text."""

from tables import Report, columns, table

JOBS = {
    "short": "A token",
    "batch": "A token for each of 8 sequences",
    "turn": "The first token of a second turn",
    "long": "A token after 4,000",
}


def over_llama(row: Report, figure: str) -> float:
    best = max(figures[figure] for name, figures in row.items() if name.startswith("llama.cpp"))
    return row["artifact"][figure] / best


def generation(report: Report) -> str:
    rows = report["generation"].items()
    against = table(
        "Model | New tokens a second | Over llama.cpp | Prompt tokens a second | Over llama.cpp"
        " | KL divergence | llama.cpp's | File, MB | llama.cpp's",
        (
            (
                name,
                *(
                    text
                    for key in ("new", "prompt")
                    for text in (f"{row['artifact'][key]:.0f}", f"{over_llama(row, key):.2f}")
                ),
                *(
                    format(row[engine][key], form)
                    for key, form in (("kl", ".2g"), ("mb", ".0f"))
                    for engine in ("artifact", "llama.cpp")
                ),
            )
            for name, row in rows
        ),
    )
    alone = table(
        "Model | Through `optimize` | With room for 8,192 | First token, s | Peak, MB",
        (
            (
                name,
                *(
                    f"{row[way]['new'] / row['artifact']['new']:.2f}" if way in row else ""
                    for way in ("optimize", "artifact with room for 8,192")
                ),
                f"{row['artifact']['first token, s']:.2f}",
                f"{row['artifact']['peak mb']:.0f}",
            )
            for name, row in rows
        ),
    )
    return f"{against}\n\n{alone}"


def conversations(report: Report) -> str:
    return table(
        " | ".join(["Model", *JOBS.values()]),
        (
            (name, *("{speedup:.2f} ({ms:.1f} ms)".format_map(row[job]) for job in JOBS))
            for name, row in report["conversations"].items()
        ),
    )


def drafts(report: Report) -> str:
    jobs = "rewriting", "free text"
    return table(
        "Model | Rewriting a passage | Free text | The same text",
        (
            (
                name,
                *(f"{row[job]['speedup']:.2f}" for job in jobs),
                "Yes" if all(row[job]["distinct texts"] == 1 for job in jobs) else "No",
            )
            for name, row in report["conversations"].items()
        ),
    )


def four_bits(report: Report) -> str:
    formats = {"Prose": ("prose", ".3f"), "Code": ("code", ".3f"), "File, MB": ("mb", ".0f")}
    return columns("Model and format", report["four_bits"], formats)


def chat_compiles(report: Report) -> str:
    formats = {
        "Compile, s": ("seconds", ".0f"),
        "Peak, MB": ("peak mb", ".0f"),
        "Artifact, MB": ("mb", ".0f"),
    }
    return columns("Model", dict(sorted(report["chat_compiles"].items())), formats)


def hybrids(report: Report) -> str:
    formats = {
        "A prompt of 256": ("prompt, over Llama's", ".2f"),
        "A token": ("token, over Llama's", ".2f"),
    }
    rows = {name: row for name, row in report["hybrids"].items() if not name.startswith("llama")}
    return columns("Layers", rows, formats)


def vision_language(report: Report) -> str:
    formats = {
        "Over eager": ("speedup", ".2f"),
        "Seconds": ("seconds", ".1f"),
        "First token, s": ("first token, s", ".1f"),
        "KL divergence": ("kl", ".2g"),
    }
    rows = {name: row["artifact"] for name, row in report["vision_language"].items()}
    return columns("Tier", rows, formats)


BLOCKS = generation, conversations, drafts, four_bits, chat_compiles, hybrids, vision_language
