"""Fit one brief target: the densities of each candidate, compared by cross-validated detection."""

from functools import cache
from typing import NamedTuple

import numpy as np

from streamdet.arrays import Bools, Floats, Ints, Singles
from streamdet.errors import StreamdetError
from streamdet.kernels.brief.blocks import BlockParameters
from streamdet.kernels.brief.density import MAX_SQUARED_NORM, DensityParameters
from streamdet.kernels.brief.peaks import compute_held_out_ratios, extract_blocks, extract_points
from streamdet.models.brief import EventDensity, pack_references
from streamdet_tools.calibration.peaks import (
    MIN_RATIO,
    Peaks,
    mark_neighbours,
    match_peaks,
    maximise_f1,
)
from streamdet_tools.learning.brief import statistics
from streamdet_tools.learning.brief.statistics import CANDIDATES, Candidate, Window
from streamdet_tools.learning.brief.timeline import Timeline

_MAX_PHASES = 6  # offsets of the block grid at which references are taken
_MAX_EXAMPLES = 512  # references, over all phases
# A random sample of the other windows, and all of those that are most like the target.
_RANDOM_COUNT, _HARD_COUNT = 512, 1024
_BANDWIDTH = 0.2  # a typical example has norm 1
# Of Bayes' threshold. Later data lie farther from all references, which shrinks their log ratios.
_PRIOR_FRACTION = 0.7
_SELECTION_MARGIN = 0.5  # errors, by which a later candidate must be better

type BlockStatistics = tuple[Floats, Bools]


class Fit(NamedTuple):
    candidate: Candidate
    density: EventDensity
    peaks: Peaks


class _Phase(NamedTuple):
    """The windows on one grid of blocks. A window is named by the block after its last."""

    statistics: BlockStatistics
    examples: Ints
    others: Ints


def compute_f1_margin(example_count: int) -> float:
    return _SELECTION_MARGIN / (2 * example_count)


def fit_density(
    timeline: Timeline, name: str, has_context: bool, hold_off: int, seed: int, needs_tail: bool
) -> Fit:
    """`has_context` is whether the samples before each occurrence are its own. Only `needs_tail`
    finds the false peaks below zero, which takes longer."""
    samples, intervals = timeline.samples, timeline.intervals[name]
    length = int(np.median(np.diff(intervals)))
    examples, normal = timeline.get_examples(name), timeline.mask_intervals()

    @cache
    def compute_statistics(uses_power: bool) -> tuple[BlockParameters, dict[int, BlockStatistics]]:
        parameters = statistics.fit_block_parameters(normal, examples, uses_power, length)
        size = parameters.block_size
        offsets = np.unique(np.arange(_MAX_PHASES) * size // _MAX_PHASES).tolist()
        return parameters, {k: extract_blocks(parameters, samples[k:]) for k in offsets}

    def fit_candidate(candidate: Candidate, floor: float) -> Fit | None:
        window = statistics.plan_window(candidate, length, has_context)
        blocks = compute_statistics(candidate.uses_power)
        return _fit_candidate(candidate, window, *blocks, intervals, hold_off, seed, floor)

    is_smooth = statistics.has_smooth_waveform(examples, length)
    best, best_f1, margin = None, -np.inf, compute_f1_margin(len(intervals))
    for candidate in sorted(CANDIDATES, key=lambda each: each.uses_power == is_smooth):
        if best_f1 + margin >= 1:
            break
        fit = fit_candidate(candidate, 0.0)
        if fit and (f1 := maximise_f1(fit.peaks)[1]) > best_f1 + margin:
            best, best_f1 = fit, f1
    if best and needs_tail:
        best = fit_candidate(best.candidate, MIN_RATIO)
    if best is None:
        raise StreamdetError(
            f"{name}: too few samples are left to learn from, in its examples or in the normal data"
        )
    return best


def _fit_candidate(
    candidate: Candidate,
    window: Window,
    parameters: BlockParameters,
    by_offset: dict[int, BlockStatistics],
    intervals: Ints,
    hold_off: int,
    seed: int,
    floor: float,
) -> Fit | None:
    """None if no example, or no other window, has enough samples."""
    size, block_count = window.block_size, window.context + window.span
    tolerance, generator = max(window.span // 2, 1), np.random.default_rng(seed)
    phases = []
    for offset, (values, is_observed) in by_offset.items():
        ends = np.rint((intervals[:, 0] - offset) / size).astype(np.int64) + window.span
        is_other = _count_in_windows(is_observed.any(1), block_count) > block_count // 2
        is_other &= ~mark_neighbours(ends, -tolerance, tolerance, len(is_other))
        phases.append(_Phase((values, is_observed), ends, np.flatnonzero(is_other)))
    whitening = statistics.compute_whitening(candidate, block_count)
    points, _ = _gather_points(whitening, phases, [phase.examples for phase in phases], np.inf)
    if not (points.any() and len(phases[0].others)):
        return None
    whitening = statistics.learn_projection(candidate, whitening, points)
    examples, example_ends = _gather_points(whitening, phases, [x.examples for x in phases])
    chosen = np.sort(generator.permutation(len(examples))[:_MAX_EXAMPLES])
    packed = pack_references(examples[chosen], np.ones(len(chosen)), example_ends[chosen])
    radius = block_count + 1  # windows that share samples with the query are held out with it
    density = DensityParameters(whitening, _BANDWIDTH**2, packed, packed)
    if not (selection := _select_counterexamples(density, phases[::2], radius, generator)):
        return None
    density = density._replace(counterexamples=pack_references(*selection))

    first = phases[0]
    ends = np.arange(block_count, len(first.statistics[0]) + 1)
    ratios = np.full(len(ends) + block_count, MIN_RATIO)
    ratios[ends] = compute_held_out_ratios(density, first.statistics, ends, radius, floor)
    ratios[ratios <= floor] = MIN_RATIO
    example_peaks, false_peaks = match_peaks(
        ratios, first.examples, window.lookahead, tolerance, hold_off // size
    )
    peaks = Peaks(
        example_peaks if len(intervals) > 1 else np.zeros(0),
        false_peaks,
        sample_count=len(first.others) * size,
        prior_threshold=_PRIOR_FRACTION * float(np.log(max(len(first.others) / len(intervals), 1))),
    )
    return Fit(
        candidate,
        EventDensity(
            size,
            *parameters[2:],
            whitening=whitening,
            bandwidth=_BANDWIDTH,
            examples=examples[chosen],
            counterexamples=selection[0],
            counterexample_weights=selection[1],
            lookahead=window.lookahead,
            onset_lag=(window.span + window.lookahead) * size - 1,
        ),
        peaks,
    )


def _count_in_windows(mask: Bools, block_count: int) -> Ints:
    """For each end from 0 to len(mask), the true entries in its window; zero if it has none."""
    totals = np.cumsum(np.append(0, mask))
    return np.append(np.zeros(block_count, int), totals[block_count:] - totals[:-block_count])


def _gather_points(
    whitening: Floats, phases: list[_Phase], ends: list[Ints], limit: float = MAX_SQUARED_NORM / 2
) -> tuple[Singles, Ints]:
    """The points at each phase's `ends` whose squared norm is under `limit`, and their ends."""
    pairs = zip(phases, ends, strict=True)
    points = np.concatenate([extract_points(whitening, x.statistics, own) for x, own in pairs])
    is_usable = np.square(points, dtype=float).sum(1) < limit
    return points[is_usable], np.concatenate(ends)[is_usable]


def _select_counterexamples(
    density: DensityParameters, phases: list[_Phase], radius: int, generator: np.random.Generator
) -> tuple[Singles, Floats, Ints] | None:
    """Points, weights and ends that stand for all the other windows."""
    ends = np.concatenate([phase.others for phase in phases])
    numbers = np.repeat(np.arange(len(phases)), [len(phase.others) for phase in phases])

    def gather_others(indices: Ints) -> tuple[Singles, Ints]:
        own_ends = [ends[indices[numbers[indices] == k]] for k in range(len(phases))]
        return _gather_points(density.whitening, phases, own_ends)

    order = generator.permutation(len(ends))
    points, point_ends = gather_others(order[:_RANDOM_COUNT])
    if not len(points):
        return None
    density = density._replace(
        counterexamples=pack_references(points, np.ones(len(points)), point_ends)
    )
    ratios = np.concatenate(
        [compute_held_out_ratios(density, x.statistics, x.others, radius, 0.0) for x in phases]
    )
    # Rounding keeps the order the same in other units.
    hard = np.argsort(-ratios.round(2), kind="stable")[: min(_HARD_COUNT, (ratios > 0).sum())]
    common = order[~np.isin(order, hard)]
    (common_points, common_ends), (hard_points, hard_ends) = map(
        gather_others, (common[:_RANDOM_COUNT], hard)
    )
    weight = max(len(common) / _RANDOM_COUNT, 1)
    return (
        np.concatenate([common_points, hard_points]),
        np.repeat([weight, 1.0], [len(common_points), len(hard_points)]),
        np.concatenate([common_ends, hard_ends]),
    )
