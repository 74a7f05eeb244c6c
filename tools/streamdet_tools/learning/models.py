"""Train a detector's background and its targets."""

import logging
from collections.abc import Callable
from itertools import compress
from typing import Any

from streamdet.arrays import Floats
from streamdet.errors import StreamdetError
from streamdet.models import Ladder, Model
from streamdet_tools.learning.lasting.joint import fit_joint_models
from streamdet_tools.learning.lasting.separation import find_separated_classes
from streamdet_tools.learning.snr_bank import BURST_STATES, build_snr_bank, raise_background_order
from streamdet_tools.parallel import map_parallel
from streamdet_tools.training.fitting import create_progress_bar, fit
from streamdet_tools.training.in_noise.fitting import SnrRange, fit_in_noise, make_snr_grid
from streamdet_tools.training.in_noise.mixer import fit_noise
from streamdet_tools.training.selection import SHORT_ORDER, select_model

log = logging.getLogger(__name__)

_MAX_PARALLEL_SIZE = 10**6  # numbers in all recordings, up to which their models train at once


def fit_recorded_models(
    normal: list[Floats],
    examples: dict[str, list[Floats]],
    options: dict[str, Any],
    *,
    faint: bool,
    is_brief: bool,
) -> tuple[Model, dict[str, Model]]:
    """For targets that were recorded as they will be met. `options` are those of `fit`."""
    kind, seed = options.get("kind"), options["seed"]
    is_open = set(options) <= {"kind", "states", "seed", "progress"}
    classes, separated = [normal, *examples.values()], set[str]()
    if examples and is_open and not is_brief and kind is None and options.get("states") is None:
        if joint := fit_joint_models(classes):
            _log_model("normal and the targets", joint[0])
            return joint[0], dict(zip(examples, joint[1:], strict=True))
        separated = set(compress(examples, find_separated_classes(classes)[1:]))
    if is_brief and is_open and kind in (None, "ar", "hfhmm"):
        # An outlier's window is as long as the order, and must not cover the whole event.
        options = options | {"order": SHORT_ORDER}
    # The states that a target needs would be wasted on a background that is plain noise.
    is_background_free = examples and (kind == "hfhmm" or options.get("states") is not None)
    # A running scale would hide the differences in level that help to tell targets apart.
    options = options | {"scaled": not examples}
    shared_keys = {"seed", "progress", "scaled"} | ({"order"} if is_brief else set())
    shared = {key: value for key, value in options.items() if key in shared_keys}

    def fit_class(name: str | None) -> Model:
        if name in separated:
            with create_progress_bar(options["progress"]) as bar:
                return _fit_named(
                    name, select_model, examples[name], False, seed, bar, BURST_STATES
                )
        if name is not None:
            return _fit_named(name, fit, examples[name], **options)
        return _fit_named("normal", fit, normal, **(shared if is_background_free else options))

    # A long recording keeps the cores busy by itself, and several at once would multiply memory.
    size = sum(x.size for part in classes for x in part)
    map_classes = map_parallel if size <= _MAX_PARALLEL_SIZE else map
    background, *recorded = map_classes(fit_class, [None, *examples])
    for name, model in zip(("normal", *examples), (background, *recorded), strict=True):
        _log_model(name, model)
    if faint and examples and (is_background_free or "order" not in options):
        background = raise_background_order(background, normal, seed)
    targets: dict[str, Model] = {}
    for (name, recordings), model in zip(examples.items(), recorded, strict=True):
        rungs = build_snr_bank(background, model, recordings, seed) if faint else {}
        compact = model.without_moments()
        targets[name] = Ladder({None: compact} | rungs) if rungs else compact
    return background.without_moments(), targets


def fit_buried_models(
    normal: list[Floats],
    examples: dict[str, list[Floats]],
    snr_db: SnrRange,
    equal_power: bool,
    options: dict[str, Any],
) -> tuple[Model, dict[str, Model]]:
    """For targets that were recorded clean, and will be met in the normal noise."""
    if extra := set(options) - {"states", "seed", "progress"}:
        raise StreamdetError(
            f"with an SNR the models are chosen for you, so leave out {min(extra)}"
        )
    levels = make_snr_grid(snr_db)
    background = _fit_named("normal", fit_noise, normal)
    _log_model("normal", background)
    snr_range, options = (levels[0], levels[-1]), options | {"equal_power": equal_power}
    return background, {
        name: _fit_named(name, fit_in_noise, clean, background, snr_range, **options)
        for name, clean in examples.items()
    }


def _fit_named[Fitted: Model](
    name: str, fit_model: Callable[..., Fitted], *arguments: Any, **options: Any
) -> Fitted:
    try:
        return fit_model(*arguments, **options)
    except StreamdetError as error:
        raise StreamdetError(f"{name}: {error}") from None


def _log_model(name: str, model: Model) -> None:
    choice = model.record.get("choice")
    log.debug("%s: %r%s", name, model, f" ({choice})" if choice else "")
