"""Chooses the language and task tokens that open the decoder of a model such as Whisper."""

from collections.abc import Mapping
from typing import Any

from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.generation.settings import refusal

REFUSED = ("return_timestamps", "no_speech_threshold")
CHOICES = ("language", "task", "is_multilingual")


class Speech:
    """One call's language and task. docs/artifacts.md describes `saved`."""

    def __init__(self, saved: Mapping[str, Any], options: dict[str, Any]) -> None:
        """Takes its own settings out of `options`, and puts in whether to sample."""
        given = {name: options.pop(name) for name in (*REFUSED, *CHOICES) if name in options}
        chosen = {k: v for k, v in given.items() if v is not None or k in REFUSED}
        self._values = values = {**saved, **chosen}
        if refused := [name for name in REFUSED if values.get(name) not in (None, False)]:
            raise refusal(values, refused)
        if not values.get("is_multilingual", True) and chosen.keys() & {"language", "task"}:
            raise ArgumentError("the model knows only English, so it takes no language or task")
        # Only a temperature in the call turns sampling on.
        if isinstance(options.get("do_sample", False), int | None):
            options["do_sample"] = options.get("temperature") not in (None, 0)

    def _token(self, setting: str, name: Any) -> int:
        table = self._values.get(f"{setting}s", {})
        if not isinstance(name, str) or name.lower() not in table:
            known = ", ".join(key for key in table if not key.startswith("<"))
            raise ArgumentError(f"{setting}: the model has no {name!r:.40}; it has {known or None}")
        return table[name.lower()]

    def openings(self, rows: int) -> list[list[list[int]]]:
        """For each row, the choices for each token that follows the decoder's first."""
        language = self._values.get("language")
        languages = language if isinstance(language, list | tuple) else [language] * rows
        if len(languages) != rows or (language is not None and None in languages):
            raise ArgumentError(f"language: expected one, or one for each of {rows} rows")
        return list(map(self._opening, languages))

    def _opening(self, language: str | None) -> list[list[int]]:
        values, task = self._values, self._values.get("task")
        opening: list[list[int]] = []
        if language is not None:
            opening = [[self._token("language", language)]]
            task = "transcribe" if task is None and "tasks" in values else task
        elif task is None:
            opening = [[] if token is None else [token] for token in values["forced"]]
        if not (opening and opening[0]):
            opening[:1] = [sorted(set(values.get("languages", {}).values()))]
        if task is not None:
            opening.append([self._token("task", task)])
        last = values.get("no_timestamps_token_id")
        if last is not None and opening[-1] != [last]:
            opening.append([last])
        return list(filter(None, opening))
