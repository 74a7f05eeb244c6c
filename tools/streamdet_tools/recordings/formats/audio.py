"""WAV and FLAC, through libsndfile. Integer samples are scaled to [−1, 1]."""

from contextlib import ExitStack
from pathlib import Path

import soundfile

from streamdet.timeseries.tables import Column, Table, get_block_length
from streamdet_tools.recordings.options import ReadOptions


def open_table(path: Path, stack: ExitStack, options: ReadOptions) -> Table:
    file = stack.enter_context(soundfile.SoundFile(path))
    blocks = file.blocks(get_block_length(file.channels), always_2d=True)
    columns = [Column(rate=file.samplerate)] * file.channels
    return Table(columns, lambda selected: (block[:, selected] for block in blocks))
