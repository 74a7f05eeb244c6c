"""Operating modes: states that are accepted as normal, stops, and states that have a name.

The samples of an accepted mode or a stop are hidden from the rest of the detector, so its models,
thresholds and learned state stay those of normal running. See docs/operating-modes.md.
"""

from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple, Self

import msgspec
import numpy as np

from streamdet.arrays import Bools, Floats
from streamdet.detection.episodes import RuleResult
from streamdet.errors import StreamdetError
from streamdet.io.batch import Batch
from streamdet.io.parts import Part
from streamdet.kernels.episodes.crossings import allocate_crossings
from streamdet.kernels.jit.call_graph import call, traceable
from streamdet.kernels.jit.records import get_width
from streamdet.kernels.modes import deferral, matching
from streamdet.kernels.modes.windows import BLOCK_COUNT, FEATURE_COUNT, HISTORY_LENGTH
from streamdet.preprocessing import ValidRange
from streamdet.preprocessing.pipeline import Pipeline

MAX_MODES = 64
_UNBOUNDED = 1e300  # stands for infinity, since files hold only finite numbers
_ROLES = {
    "accepted": matching.ACCEPTED_MODE,
    "stopped": matching.STOPPED_MODE,
    "named": matching.NAMED_MODE,
}

type _Count = Annotated[int, msgspec.Meta(ge=0, le=2**40)]


class ModeDesign(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Lengths are in input samples. `matching.MODE` describes them."""

    role: Literal["accepted", "stopped", "named"]
    name: str = ""
    """The label of a named mode's episodes. For another mode, where it came from."""
    window: Annotated[int, msgspec.Meta(ge=1, le=2**30)]
    lead_time: _Count
    min_lead_time: _Count = 0
    settling_time: _Count
    max_duration: _Count | None = None
    starts_episodes: bool = False


class Mode(NamedTuple):
    design: ModeDesign
    origins: Floats
    box: Floats
    envelope: Floats
    """These three are one mode's part of `matching.MatchParameters`."""

    def is_same(self, other: Mode) -> bool:
        return self.design == other.design and all(
            map(np.array_equal, self[1:], other[1:], strict=True)
        )


class ModeSet(tuple[Mode, ...]):
    """A detector's modes. Where several match, the last one wins."""

    __slots__ = ()
    kind = "modes"

    @property
    def names(self) -> list[str]:
        """The labels that its named modes give."""
        return list(dict.fromkeys(x.design.name for x in self if x.design.role == "named"))

    def stack_arrays(self) -> list[Floats]:
        return [np.array([mode[k] for mode in self], float) for k in range(1, len(Mode._fields))]

    def to_part(self) -> Part:
        arrays = (x.clip(-_UNBOUNDED, _UNBOUNDED) for x in self.stack_arrays())
        designs = msgspec.to_builtins([mode.design for mode in self])
        return Part(
            self.kind, {"designs": designs}, dict(zip(Mode._fields[1:], arrays, strict=True))
        )

    @classmethod
    def from_part(cls, part: Part) -> Self:
        designs = msgspec.convert(part.fields["designs"], list[ModeDesign])
        arrays = (np.array(part.arrays[name], float) for name in Mode._fields[1:])
        restored = (np.where(np.abs(x) >= _UNBOUNDED, np.copysign(np.inf, x), x) for x in arrays)
        return cls(map(Mode, designs, *restored, strict=True))


class ModeFilter:
    """Runs before a detector's transforms, and again after its episodes have been merged.

    It has two of the detector's tables, from number `first_table` on.
    """

    def __init__(
        self, modes: ModeSet, pipeline: Pipeline, threshold: float, first_table: int
    ) -> None:
        self.first_table = first_table
        channels, self._decimation = pipeline.channels, pipeline.decimation
        shapes = [(channels,), (channels, FEATURE_COUNT, matching.BOX_WIDTH), (channels, 3)]
        for _, *arrays in modes:
            if list(map(np.shape, arrays)) != shapes or any(np.isnan(x).any() for x in arrays):
                raise StreamdetError(
                    f"a mode's arrays do not fit {channels} channel(s), or hold NaN"
                )
        if len(modes) > MAX_MODES:
            raise StreamdetError(
                f"a detector has at most {MAX_MODES} modes, not {len(modes)}; learn it again from "
                "recordings that include them"
            )
        rows = np.array([_list_fields(mode.design) for mode in modes], float)
        ranges = np.tile([-np.inf, np.inf], (channels, 1))
        ranges = next(
            (x.limits for x in pipeline.transforms[:1] if isinstance(x, ValidRange)), ranges
        )
        origins, boxes, envelopes = modes.stack_arrays()
        self._match = matching.MatchParameters(rows, origins, boxes, envelopes, ranges)
        self._defer = deferral.DeferralParameters(rows, float(threshold), self._decimation)
        self.state_sizes = [
            matching.get_state_size(len(modes), channels),
            get_width(deferral.REPORT_STATE),
        ]

    @traceable
    def hide_samples(self, tables: Sequence[Floats], batch: Batch) -> tuple[Batch, Floats]:
        """The batch with NaN for each sample of an accepted mode, and each sample's verdict."""
        output = np.empty(batch.samples.shape)
        verdicts = np.empty((len(output), get_width(matching.VERDICT)))
        table, segments = tables[self.first_table], (batch.rows, batch.offsets, batch.samples)
        call(matching.match_modes, self._match, table, *segments, output, verdicts)
        return batch._replace(samples=output), verdicts

    @traceable
    def mark_samples(self, batch: Batch, transformed: Batch, verdicts: Floats) -> None:
        """Tell the hidden samples of `transformed` from missing ones, in place."""
        inputs = batch.offsets, batch.start_indices, self._decimation
        segments = transformed.offsets, transformed.start_indices, transformed.samples
        call(matching.mark_suspended, self._match.modes, verdicts, inputs, *segments)

    @traceable
    def report_episodes(
        self,
        tables: Sequence[Floats],
        batch: Batch,
        transformed: Batch,
        verdicts: Floats,
        result: RuleResult,
    ) -> RuleResult:
        table, crossings = tables[self.first_table + 1], allocate_crossings(2 * len(result.trace))
        inputs = batch.offsets, batch.start_indices, self._decimation
        segments = transformed.rows, transformed.offsets, transformed.start_indices
        signals = result.crossings, result.trace, crossings
        call(deferral.report_episodes, self._defer, table, verdicts, inputs, *segments, *signals)
        return result._replace(crossings=crossings)

    def find_visits(self, samples: Floats) -> Bools:
        """Which samples of a recording are in an accepted mode or a stop, or are entering one."""
        tables = [np.zeros((1, self.state_sizes[0]))] * (self.first_table + 1)
        _, verdicts = self.hide_samples(tables, Batch.from_samples(samples))
        numbers = verdicts.view(matching.VERDICT)["mode_number"][:, 0]
        is_visit = np.zeros(len(samples), bool)
        for number, mode in enumerate(self._match.modes.view(matching.MODE)[:, 0], 1):
            is_hidden = (numbers == number) & (mode["role"] != matching.NAMED_MODE)
            entry_length = int(mode["settling_time"]) + HISTORY_LENGTH
            for index in np.flatnonzero(is_hidden & ~np.append(False, is_hidden[:-1])):
                is_visit[max(index - entry_length, 0) : index] = True
            is_visit |= is_hidden
        return is_visit

    def find_stopped(self, tables: Sequence[Floats]) -> Bools:
        table = tables[self.first_table + 1]
        is_stop = self._match.modes.view(matching.MODE)["role"][:, 0] == matching.STOPPED_MODE
        numbers = table.view(deferral.REPORT_STATE)["mode_number"][:, 0].astype(int)
        return np.asarray(np.append(False, is_stop)[numbers])


def _list_fields(design: ModeDesign) -> list[float]:
    block_count = min(design.window, BLOCK_COUNT)
    return [
        _ROLES[design.role],
        design.window // block_count,
        block_count,
        design.lead_time,
        design.min_lead_time,
        design.settling_time,
        design.max_duration or np.inf,
        design.starts_episodes,
    ]
