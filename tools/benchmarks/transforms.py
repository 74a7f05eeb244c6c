"""What the envelope and decimation do for faint bearing faults, with no recording of the fault.

Detectors learn from the first half of the normal recording. Trials add the second half of each
fault's recording at load 1 to the second half of the normal one. Every band is reported, so no
setting is chosen on the scored data.
"""

import numpy as np

from bearings import FAULTS, load_recordings
from streamdet_tools import learn, mix
from timing import find_data_directory, find_start_indices

RATE, LEAD_IN, FAULT_LENGTH, TRIAL_COUNT = 12_000, 6000, 12_000, 5
SNRS_DB = -10, -15, -20, -25
FRONT_ENDS = {"none": {}, "decimate=4": {"decimate": 4}}
FRONT_ENDS |= {
    f"envelope={band}": {"envelope": band} for band in ((500, 2000), (2000, 4000), (4000, 6000))
}


def draw_trials(normal, faults, snr_db):
    length = LEAD_IN + FAULT_LENGTH
    for fault in faults:
        for trial in range(TRIAL_COUNT):
            noise = normal[trial * (len(normal) - length) // TRIAL_COUNT :][:length]
            signal = fault[trial * (len(fault) - FAULT_LENGTH) // TRIAL_COUNT :][:FAULT_LENGTH]
            yield np.append(noise[:LEAD_IN], mix(signal, noise[LEAD_IN:], snr_db))


def describe_detections(detector, trials):
    """A trial whose first start precedes the fault counts as a miss."""
    first_starts = (find_start_indices(detector, x)[:1] for x in trials)
    delays = [index - LEAD_IN for found in first_starts for index in found if index >= LEAD_IN]
    median = f"{1000 * np.median(delays) / RATE:.0f} ms" if delays else "-"
    return f"{len(delays) / len(trials):>5.0%} {median:>7}"


def main():
    if not (directory := find_data_directory("bearings")):
        return
    training, normal, _, unseen = load_recordings(directory)
    faults = [unseen[name, 1] for name in FAULTS]
    trials = [list(draw_trials(normal, faults, snr_db)) for snr_db in SNRS_DB]
    # Interference below every band, such as from a second machine.
    hum = normal + normal.std() * np.sin(2 * np.pi * 100 / RATE * np.arange(len(normal)))
    print(f"found within 1 s, and median delay, in {len(trials[0])} trials at {SNRS_DB} dB;")
    print(f"then starts in {len(normal):,} normal samples, without and with a 100 Hz tone at 0 dB")
    for name, options in FRONT_ENDS.items():
        detector = learn(training, rate=RATE, **options)
        columns = "  ".join(describe_detections(detector, group) for group in trials)
        print(
            f"{name:<22}{columns}  ", *(len(find_start_indices(detector, x)) for x in (normal, hum))
        )
