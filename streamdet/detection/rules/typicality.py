"""The rule that needs no target: is the stream still typical of its background? (Ihler, 5.2.1)

Each test is a control chart on one output of a feature.
"""

from collections.abc import Sequence
from typing import cast

import numpy as np
from msgspec.structs import astuple, replace

from streamdet.arrays import Floats
from streamdet.detection.episodes import RuleResult, SequentialTest, measure_baseline
from streamdet.detection.features import FEATURES
from streamdet.detection.features.extractor import FeatureExtractor
from streamdet.detection.features.log_likelihood import LogLikelihood
from streamdet.detection.rules.contract import ATYPICAL, DRAW_COUNT, Components, Rule
from streamdet.detection.settings import ControlChart, Settings, check_test_count
from streamdet.errors import StreamdetError
from streamdet.io.batch import Batch
from streamdet.kernels.jit.call_graph import call, traceable
from streamdet.kernels.sequential.control_charts import compute_increments
from streamdet.models import AR, Model
from streamdet.models.contract import Whitener

_OUTLIER_MARGIN = 40.0  # nats below the score's floor at which a sample is an outlier


class Typicality(Rule):
    name = "typicality"
    extractor: FeatureExtractor

    def __init__(self, components: Components) -> None:
        background, calibration = components.background, components.calibration
        check_test_count(len(calibration.charts or ()))
        unfitted = self.list_unfitted(components)
        draws = [_draw_normal_samples(background)] if unfitted else []
        if "whitener" in unfitted:
            mean, variance = draws[0].mean(0), np.maximum(draws[0].var(0), 1e-200)
            white = AR(intercept=mean, coefficients=[], variance=variance)
            components = components._replace(whitener=white.drop_correlations())
        whitener = cast(Whitener, components.whitener or background.get_channel_whitener())
        if whitener.channels != background.channels:
            raise StreamdetError("the whitener and the background differ in number of channels")
        features = {name: cls(background) for name, cls in FEATURES.items() if cls.is_default}
        features |= {feature.name: feature for feature in components.features}
        self.extractor = FeatureExtractor(background, whitener, list(features.values()))
        self.models = self.extractor.models
        values, charts = self.extractor.extract_values(draws), calibration.charts
        if "charts" in unfitted:
            charts = self.extractor.design_charts(values, values[:, :0], part_count=1)
        self._create_tests(charts or [], background.channels)
        calibration = replace(calibration, charts=charts)
        if components.settings.warm_up and unfitted & {"charts", "baselines"}:
            rows = zip(self._compute_increments(values), values[self._value_rows], strict=True)
            baselines = [measure_baseline(row[np.isfinite(feature)]) for row, feature in rows]
            calibration = replace(calibration, baselines=baselines)
        floors = [chart.floor for chart in charts or () if chart.feature == LogLikelihood.name]
        is_self_starting = background.learning_samples > 0
        self._create_tracker(
            components._replace(calibration=calibration),
            memory=self.extractor.memory,
            outlier_thresholds=[max(floors, default=0) - _OUTLIER_MARGIN]
            + [-np.inf] * len(self.tests),
            # With no recording, nothing says how large a spike may be normal.
            rejects_outliers=is_self_starting,
            models=(),  # each feature is NaN where a missing value invalidates it
        )
        self.state_sizes += self.extractor.state_sizes

    def _create_tests(self, charts: Sequence[ControlChart], channel_count: int) -> None:
        outputs, keys = self.extractor.outputs, [(chart.feature, chart.output) for chart in charts]
        if not keys or not set(keys) <= set(outputs):
            raise StreamdetError("the control charts do not fit the background and the features")
        self.tests = []
        for chart, key in zip(charts, keys, strict=True):
            channel = outputs[key].outputs[chart.output] if channel_count > 1 else 0
            kind, group = outputs[key].test_kind, -1 if channel is None else channel
            fields = chart.slope, chart.offset, *outputs[key].describe_change(chart.slope)
            self.tests.append(SequentialTest(kind, ATYPICAL, None, channel, group, *fields))
        self._value_rows = np.array(list(map(list(outputs).index, keys)), np.int64)
        self._coefficients = np.array([astuple(chart)[2:] for chart in charts], np.float64)
        self._saturates = np.array([test.kind == "distance" for test in self.tests])

    @classmethod
    def check(cls, settings: Settings, has_targets: bool) -> None:
        if has_targets:
            raise StreamdetError("the typicality rule takes no targets")
        super().check(settings, has_targets)

    @classmethod
    def list_unfitted(cls, components: Components) -> set[str]:
        whitener = components.whitener or components.background.get_channel_whitener()
        fitted = {"charts": components.calibration.charts, "whitener": whitener}
        return super().list_unfitted(components) | {k for k, v in fitted.items() if v is None}

    @traceable
    def advance(self, tables: Sequence[Floats], batch: Batch, scores: Floats) -> RuleResult:
        background_scores, values = self.extractor.advance(tables[1:], batch, scores)
        increments = self._compute_increments(values)
        if self.models and batch.samples.shape[1] > 1:  # the channels' charts need no valid score
            call(np.fmin, background_scores, np.inf, background_scores)
        return self.tracker.advance(tables[0], batch, background_scores, increments, increments)

    def _compute_increments(self, values: Floats) -> Floats:
        increments = np.empty((len(self.tests), values.shape[1]))
        charts = self._value_rows, self._coefficients, self._saturates
        call(compute_increments, *charts, values, increments)
        return increments


def _draw_normal_samples(background: Model) -> Floats:
    """Samples that are typical by construction."""
    if background.learning_samples:
        shape = background.learning_samples + DRAW_COUNT, background.channels
        return np.random.default_rng(0).standard_normal(shape)
    return np.nan_to_num(background.sample(DRAW_COUNT, seed=0).reshape(DRAW_COUNT, -1))
