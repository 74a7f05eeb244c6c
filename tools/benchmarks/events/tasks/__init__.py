"""One module for each task. Each defines:

DIRECTORY                        the data set's directory under STREAMDET_DATA
BASELINE                         a description of the baseline
FIGURES                          the rows of the task's table
list_recordings(directory)       the recordings' names; their order defines the two halves
select_quick(names)              the names in the quick subset
load_recording(directory, name)  the `recording` that the next three functions take
run_streamdet(recording)         `events`, in a form that JSON can store
run_baseline(recording)          `events` in the same form
score_events(recording, events)  a dict of numbers, which FIGURES aggregate
"""

TASK_NAMES = (
    "metrics",
    "fridges",
    "office",
    "wear",
    "heartbeats",
    "process",
    "diagnosis",
    "pump",
    "seismic",
    "arrivals",
    "anomalies",
)
