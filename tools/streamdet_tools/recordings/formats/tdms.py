"""LabVIEW binary files (.tdms)."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from nptdms import TdmsFile

from streamdet.timeseries.sampling import rates
from streamdet.timeseries.tables import Table, TimeOrigin
from streamdet_tools.recordings.formats import variables
from streamdet_tools.recordings.options import ReadOptions


class _Channel:
    def __init__(self, channel: Any) -> None:
        self._channel = channel
        self.shape, self.dtype = (len(channel),), channel.dtype

    def __getitem__(self, key: slice) -> Any:
        return self._channel[key]


def open_table(path: Path, stack: ExitStack, options: ReadOptions) -> Table:
    groups = stack.enter_context(TdmsFile.open(path)).groups()
    channels = {
        f"{channel.group_name}/{channel.name}" if len(groups) > 1 else channel.name: channel
        for group in groups
        for channel in group.channels()
        if channel.dtype.kind in "fiubcM"
    }
    table = variables.open_arrays({name: _Channel(x) for name, x in channels.items()})
    for k, (name, channel) in enumerate(channels.items()):
        column, properties = table.columns[k], channel.properties
        rate = rates.parse_rate_setting("increment", properties.get("wf_increment", 0))
        start, origin = properties.get("wf_start_time"), column.origin
        # LabVIEW writes its epoch, 1904, where the time is not set.
        if rate and isinstance(start, np.datetime64) and start > np.datetime64(0, "s"):
            seconds = (start - np.datetime64(0, "s")) / np.timedelta64(1, "s")
            origin = origin or TimeOrigin(seconds + properties.get("wf_start_offset", 0))
        table.columns[k] = column._replace(name=name, rate=rate, origin=origin)
    return table
