"""`fit`: one model from recordings. Unspecified settings are selected by held-out likelihood."""

import inspect
from collections.abc import Callable
from typing import Any

from tqdm import tqdm

from streamdet.errors import StreamdetError
from streamdet.models import Model
from streamdet.models.trainer import TRAINERS
from streamdet_tools.conversion import RecordingConverter
from streamdet_tools.training import levinson, selection
from streamdet_tools.training.cleaning import clean_recordings
from streamdet_tools.training.corpus import Corpus, Recordings, as_recordings, check_integer
from streamdet_tools.training.hfhmm import MAX_STATES
from streamdet_tools.training.kde.fitting import fit_kde
from streamdet_tools.training.kde.options import KDEOptions

_BUILT_IN_KINDS = ("ar", "hfhmm", "kde")


def fit(
    recordings: Recordings,
    kind: str | None = None,
    *,
    states: int | None = None,
    order: int | None = None,
    scaled: bool = True,
    seed: int = 0,
    progress: bool | None = None,
    **options: Any,
) -> Model:
    """Fit one model to recordings. Settings that are None are selected by held-out likelihood.

    Parameters
    ----------
    recordings : (T,) or (T, channels) array, DataFrame or Series, or a list of them
    kind : {"ar", "hfhmm", "kde"}, or the name of a plugin's trainer
    states : int
        An HFHMM's number of hidden states.
    order : int
        The number of lags of an AR model or HFHMM.
    scaled : bool
        Whether a running scale is a candidate, when no other setting is given.
    seed : int
    progress : bool
        Whether to show a progress bar. By default it is shown if standard error is a terminal.
    **options
        A KDE's options (docs/kde.md), or those of a plugin's trainer. A trainer also receives
        `states` and `order`, if they are given.

    Returns
    -------
    Model
        Its `record` describes the training.
    """
    converter = RecordingConverter()
    samples = converter.convert_samples(recordings)
    model = _fit_samples(samples, kind, states, order, scaled, seed, progress, options)
    model.record |= converter.record | ({"rate": converter.rate} if converter.rate else {})
    return model


def _fit_samples(
    recordings: Recordings,
    kind: str | None,
    states: int | None,
    order: int | None,
    scaled: bool,
    seed: int,
    progress: bool | None,
    options: dict[str, Any],
) -> Model:
    check_integer("seed", seed)
    if kind is not None and kind not in _BUILT_IN_KINDS:
        return _run_trainer(recordings, kind, seed, options | {"states": states, "order": order})
    # The recordings may be of a target that is one burst, so they are cleaned as a target's are.
    recordings, _ = clean_recordings(as_recordings(recordings), "training")
    if order is not None:
        check_integer("order", order)
    if states is not None:
        if kind == "ar":
            raise StreamdetError("an AR model has no states")
        check_integer("states", states, 1, MAX_STATES)
    if kind == "kde" or options:
        kde_options = _construct(KDEOptions, options, "fit")
        if kind not in (None, "kde") or states is not None or order is not None:
            raise StreamdetError(
                "states and order do not apply to a KDE, and options such as history only to a KDE"
            )
        with create_progress_bar(progress) as bar:
            return fit_kde(recordings, kde_options, seed, bar)
    if kind is None and states is None and order is None:
        with create_progress_bar(progress) as bar:
            return selection.select_model(recordings, scaled, seed, bar)
    corpus = Corpus(recordings)
    corpus.check_model_size(states or (2 if kind == "hfhmm" else 1), order or 0)
    linear_order = levinson.select_order(corpus) if order is None else order
    if kind != "ar":
        orders = selection.list_orders(corpus, linear_order) if order is None else [order]
        required = kind == "hfhmm" or states is not None
        with create_progress_bar(progress) as bar:
            trainer, best, _ = selection.select_hfhmm(corpus, states, orders, required, seed, bar)
            if best:
                return trainer.refine(best)
    return levinson.fit_ar(corpus, linear_order)


def _run_trainer(data: Recordings, kind: str, seed: int, options: dict[str, Any]) -> Model:
    if kind not in (plugin_kinds := TRAINERS.list_names()):
        kinds = ", ".join(dict.fromkeys([*_BUILT_IN_KINDS, *plugin_kinds]))
        raise StreamdetError(f"unknown kind {kind!r}; the kinds are {kinds}")
    name, recordings = f"the trainer {kind!r}", as_recordings(data)
    options = {key: value for key, value in options.items() if value is not None}
    model = _construct(TRAINERS[kind], options, name).fit(recordings, seed)
    channels = recordings[0].shape[1]
    if not isinstance(model, Model) or model.channels != channels:
        raise StreamdetError(f"{name} must return a Model of {channels} channel(s), not {model!r}")
    return model


def _construct[T](constructor: Callable[..., T], options: dict[str, Any], name: str) -> T:
    """Check the options against the signature. None selects an option's default."""
    try:
        inspect.signature(constructor).bind(**options)
    except TypeError as error:
        raise StreamdetError(f"invalid options for {name}: {error}") from None
    return constructor(**{key: value for key, value in options.items() if value is not None})


def create_progress_bar(progress: bool | None) -> tqdm[Any]:
    return tqdm(unit=" steps", disable=None if progress is None else not progress, leave=False)
