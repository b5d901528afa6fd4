"""Loads a repository that sentence-transformers saved, for `tvmcast compile`."""

import json
import warnings
from pathlib import Path
from typing import Any

_CROSS_ENCODER_KEYS = {"sentence_transformers", "sbert_ce_default_activation_function"}


def _file(name: str, file: str, revision: str | None) -> Path | None:
    import transformers

    try:
        found = transformers.utils.cached_file(name, file, revision=revision)
    except OSError:
        return None
    return Path(found) if found else None


def _kind(name: str, revision: str | None) -> tuple[str, Path] | None:
    """The class that saved the repository, and its folder."""
    if modules := _file(name, "modules.json", revision):
        saved = _file(name, "config_sentence_transformers.json", revision)
        config = json.loads(saved.read_bytes()) if saved else {}
        return config.get("model_type", "SentenceTransformer"), modules.parent
    # An older CrossEncoder left only a key in the transformer's configuration.
    saved = _file(name, "config.json", revision)
    if saved and _CROSS_ENCODER_KEYS & json.loads(saved.read_bytes()).keys():
        return "CrossEncoder", saved.parent
    return None


def _loaded(name: str, kind: str, folder: Path) -> Any:
    import sentence_transformers
    import torch
    import transformers

    from tvmcast.compiler.frontends.transformers import sentences

    if kind not in ("SentenceTransformer", "CrossEncoder"):
        raise ValueError(f"it is a {kind}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = getattr(sentence_transformers, kind)(
        name,
        device="cpu",
        revision=None if Path(name).is_dir() else folder.name,
        trust_remote_code=False,
        model_kwargs={"dtype": torch.float32},
    )
    sentences.describe(model)
    model.transformers_model.name_or_path = str(folder.absolute())
    return model


def find(name: str, revision: str | None) -> Any:
    """The model, or None if only its transformer can be compiled, which a warning explains."""
    try:
        found = _kind(name, revision)
    except (ImportError, ValueError, AttributeError):
        # Loading it with transformers says what is wrong.
        return None
    try:
        return found and _loaded(name, *found)
    except Exception as error:
        is_absent = isinstance(error, ImportError) and error.name == "sentence_transformers"
        cause = "pip install sentence-transformers" if is_absent else str(error).partition("\n")[0]
        message = f"only the transformer of {name} is compiled, with no encode or predict: {cause}"
        warnings.warn(message, stacklevel=1)
        return None
