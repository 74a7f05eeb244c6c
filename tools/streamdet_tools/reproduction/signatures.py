"""Ihler's chapter 5. His signatures are not public, so this uses SVC2004 (Yeung et al., 2004)."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from streamdet.arrays import Floats
from streamdet.models import KDE
from streamdet_tools import recordings
from streamdet_tools.reproduction import kde_inspection
from streamdet_tools.reproduction.exhibits import Exhibit
from streamdet_tools.verification import enroll

_USERS = 11, 12, 13, 14  # The first users that were not used to design `enroll`.
_HISTORY = 10
_COORDINATES = {
    "(dx, dy)": "difference",
    "(x, y)": "level,difference",
    "(dx, dy) and time": "difference,time",
}

type Models = dict[str, list[KDE]]  # By coordinates, then by writer.


class Writer(NamedTuple):
    user: int
    enrolled: list[Floats]
    genuine: list[Floats]
    forged: list[Floats]


def read_signature(
    data_directory: Path, user: int, number: int, columns: Sequence[int] = (0, 1)
) -> Floats:
    """Numbers 1 to 20 are genuine, and 21 to 40 skilled forgeries. Columns 0 and 1 are x and y."""
    path = data_directory / "signatures" / f"U{user}S{number}.TXT"
    return recordings.read(path, [str(column) for column in columns], gaps="skip").samples


def read_writers(data_directory: Path, quick: bool) -> list[Writer]:
    """As in the thesis, eight signatures are enrolled, and all begin at the origin."""
    writers = []
    for user in _USERS[: 1 if quick else None]:
        paths = [read_signature(data_directory, user, number) for number in range(1, 41)]
        paths = [path - path[0] for path in paths]
        writers.append(Writer(user, paths[: 2 if quick else 8], paths[8:20], paths[20:]))
    return writers


def compute_equal_error_rate(genuine: Floats, forged: Floats) -> float:
    """Return the mean of the two error rates at the threshold where they are closest."""
    thresholds = np.concatenate([genuine, forged], axis=-1).reshape(-1, 1)
    false_rejects = (genuine.ravel() < thresholds).mean(1)
    false_accepts = (forged.ravel() >= thresholds).mean(1)
    index = np.argmin(np.abs(false_rejects - false_accepts))
    return float((false_rejects + false_accepts)[index] / 2)


def build_exhibits(writers: list[Writer], quick: bool) -> Iterator[Exhibit]:
    options = {"history": _HISTORY, "statistics": 1 if quick else 3, "examples": 4000}
    models = {
        name: [kde_inspection.fit_kde(w.enrolled, coordinates=value, **options) for w in writers]
        for name, value in _COORDINATES.items()
    }
    yield _build_paths_exhibit(models, writers)
    yield _build_scores_exhibit(models, writers)


def _build_paths_exhibit(models: Models, writers: list[Writer]) -> Exhibit:
    shape = len(writers), 1 + len(models)
    figure, axes = kde_inspection.create_panels(shape, 0.4 + 1.3 * len(writers))
    title = "Figures 5.1 and 5.2 on SVC2004: synthesised signatures, and their distance from real"
    exhibit = Exhibit("ihler-signature-paths", title, [], figure)
    for index, (writer, row) in enumerate(zip(writers, axes, strict=True)):
        length = round(np.mean([len(path) for path in writer.enrolled]))
        paths = {"genuine": writer.genuine}
        for name, writer_models in models.items():
            model = writer_models[index]
            paths[name] = [model.sample(length, seed) for seed in range(20)]
            if not model.duration:  # Sampling starts after the first samples of a real signature.
                paths[name] = [np.vstack([model.opening, path])[:length] for path in paths[name]]
        exhibit.rows.append({"user": writer.user})
        for (name, sampled), panel in zip(paths.items(), row, strict=True):
            panel.plot(*sampled[0].T, "k" if name == "genuine" else "C0", linewidth=0.9)
            panel.set(xticks=[], yticks=[], title="" if index else name)
            distances = [min(_compute_distance(x, y) for y in writer.enrolled) for x in sampled]
            exhibit.rows[-1][name] = round(float(np.median(distances)), 2)
        row[0].set_ylabel(f"user {writer.user}")
    return exhibit


def _compute_distance(path: Floats, reference: Floats) -> float:
    """Return the RMS distance of the centred, time-normalised paths over `reference`'s radius."""
    x, y = (p[np.linspace(0, len(p) - 1, 200).round().astype(int)] for p in (path, reference))
    return float(np.sqrt((x - y).var(0).sum() / y.var(0).sum()))


def _build_scores_exhibit(models: Models, writers: list[Writer]) -> Exhibit:
    figure, axes = kde_inspection.create_panels((1, len(models) + 1), 4)
    title = "Figure 5.3 on SVC2004: equal error rates against skilled forgeries, in %"
    exhibit = Exhibit("ihler-signature-scores", title, [], figure)
    for name, panel in zip([*models, "enroll"], axes[0], strict=True):
        exhibit.rows.append({"method": name})
        for index, writer in enumerate(writers):
            test_paths = writer.genuine + writer.forged
            if name in models:
                model = models[name][index]
                values = [float(model.score(path)[model.settling :].mean()) for path in test_paths]
            else:
                values = list(map(enroll(writer.enrolled).similarity, test_paths))
            genuine, forged = np.split(np.array(values), [len(writer.genuine)])
            panel.plot(np.full(len(genuine), index - 0.15), genuine, "C0o", fillstyle="none")
            panel.plot(np.full(len(forged), index + 0.15), forged, "C3x")
            rate = compute_equal_error_rate(genuine, forged)
            exhibit.rows[-1][f"user {writer.user}"] = round(100 * rate, 1)
        panel.set_xticks(range(len(writers)), [str(writer.user) for writer in writers])
        panel.set(title=name, xlabel="user", xlim=(-0.5, len(writers) - 0.5))
    axes[0, 0].set_ylabel("mean log-likelihood, nats")
    axes[0, -1].set_ylabel("similarity")
    figure.legend(axes[0, 0].lines[:2], ["genuine", "forged"], loc="outside lower center", ncols=2)
    return exhibit
