"""Draws a token from scores, after the cuts that transformers' warpers make."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from tvmcast.runtime.errors import CheckError
from tvmcast.runtime.generation.settings import Settings

_LANES, _TOP_H_CANDIDATES = 256, 100


def top_k(scores: np.ndarray, count: int) -> np.ndarray:
    """The positions of the `count` greatest scores, and of any that tie with the least of them."""
    if not 0 < count < len(scores):
        return np.arange(len(scores))
    candidates = None
    if count <= _LANES < len(scores):
        # The greatest of each lane's scores give a floor, above which few scores lie.
        best = scores[: len(scores) // _LANES * _LANES].reshape(-1, _LANES).max(0)
        candidates = np.flatnonzero(scores >= np.partition(best, -count)[-count])
        scores = scores[candidates]
    found = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    return found if candidates is None else candidates[found]


def best(scores: np.ndarray, count: int) -> np.ndarray:
    """The positions of the `count` greatest scores, from the greatest down."""
    found = top_k(scores, max(count, 1))
    return found[np.argsort(-scores[found], kind="stable")][:count]


def _entropy(chances: np.ndarray) -> float:
    return float(-(chances * np.log(chances)).sum())


def _top_h(chances: np.ndarray, share: float) -> np.ndarray:
    order = np.argsort(-chances, kind="stable")
    entropies = (-chances * np.log(chances))[order].cumsum()
    return order[: max(1, int((entropies <= share * entropies[-1]).sum()))]


def _top_p(chances: np.ndarray, mass: float) -> np.ndarray:
    order = np.argsort(chances, kind="stable")
    return order[int((chances[order[:-1]].cumsum() <= 1 - mass).sum()) :]


def _typical(chances: np.ndarray, mass: float) -> np.ndarray:
    distances = np.abs(np.log(chances) + _entropy(chances))
    order = np.argsort(distances)
    return distances <= distances[order[(chances[order[:-1]].cumsum() < mass).sum()]]


def _at_least(chances: np.ndarray, floor: float) -> np.ndarray:
    return chances >= min(floor, chances.max())


def _cuts(settings: Settings) -> Iterator[Callable[[np.ndarray], np.ndarray]]:
    """Each picks from the probabilities that the one before it left, in transformers' order."""
    if (share := settings.top_h) is not None:
        yield lambda p: _top_h(p, share)
        yield lambda p: top_k(p, settings.top_k)
    if settings.top_p < 1:
        yield lambda p: _top_p(p, settings.top_p)
    if settings.min_p:
        yield lambda p: _at_least(p, settings.min_p * p.max())
    if settings.typical_p < 1:
        yield lambda p: _typical(p, settings.typical_p)
    if 0 < settings.epsilon_cutoff < 1:
        yield lambda p: _at_least(p, settings.epsilon_cutoff)
    if 0 < (eta := settings.eta_cutoff) < 1:
        yield lambda p: _at_least(p, min(eta, math.sqrt(eta) * math.exp(-_entropy(p))))


def distribution(scores: np.ndarray, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that may be drawn, and the probability of each."""
    tokens = top_k(scores, settings.top_k if settings.top_h is None else _TOP_H_CANDIDATES)
    kept = scores[tokens].astype(np.float64)
    chances = np.exp((kept - kept.max()) / settings.temperature)
    chances /= chances.sum()
    tokens, chances = tokens[chances > 0], chances[chances > 0]
    for cut in _cuts(settings):
        picked = cut(chances)
        tokens, chances = tokens[picked], chances[picked] / chances[picked].sum()
    return tokens, chances


def warped(scores: np.ndarray, settings: Settings) -> np.ndarray:
    """The scores as transformers' warpers leave them."""
    if not (settings.do_sample and settings.temperature):
        return scores
    tokens, result = distribution(scores, settings)[0], np.full_like(scores, -np.inf)
    result[tokens] = scores[tokens] / settings.temperature
    return result


def choose(scores: np.ndarray, settings: Settings, random: np.random.Generator) -> int:
    """The best token, or one drawn at random if the settings say so."""
    token = int(scores.argmax())
    if not math.isfinite(scores[token]):
        raise CheckError(f"no token can be chosen, as the best score is {scores[token]}")
    if not (settings.do_sample and settings.temperature):
        return token
    tokens, chances = distribution(scores, settings)
    totals = chances.cumsum()
    return int(tokens[totals.searchsorted(random.random() * totals[-1], "right")])
