"""NumPy's .npz."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np

from streamdet.errors import StreamdetError
from streamdet.timeseries.tables import Table
from streamdet_tools.recordings.formats import variables
from streamdet_tools.recordings.options import ReadOptions


def open_table(path: Path, stack: ExitStack, options: ReadOptions) -> Table:
    archive = np.lib.npyio.NpzFile(stack.enter_context(path.open("rb")), allow_pickle=False)
    arrays = {name: array for name, array in archive.items() if isinstance(array, np.ndarray)}
    if not arrays:
        raise StreamdetError("the archive has no arrays")
    return variables.open_table(arrays)
