import json

import pytest
from streamdet_example.senml import SenML

from streamdet.plugin import BadMessage, Reading
from streamdet.testing import check_format

PACK = [
    {"bn": "pump/", "bt": 1.7e9, "bv": 100, "bu": "A", "bver": 5, "n": "amps", "t": 1, "v": 2},
    {"n": "amps", "v": 1.5, "later": "ignored"},
    {"n": "serial", "vs": "A7"},
    {"bn": "door/", "n": "open", "t": 2, "vb": True},
]


def read_pack(pack, **keys):
    return SenML(**keys).read("topic", json.dumps(pack).encode())


def test_the_format_meets_the_contract():
    check_format(SenML(), [json.dumps(PACK).encode(), b'[{"v": 1}]'])


def test_base_fields_persist_and_records_are_sorted_by_time():
    assert read_pack(PACK) == [
        Reading("pump/amps", 101.5, "", 1.7e9),
        Reading("pump/amps", 102, "", 1.7e9 + 1),
        Reading("door/open", 1, "", 1.7e9 + 2),
    ]


def test_names_as_channels():
    assert read_pack(PACK, names_are_channels=True)[0] == Reading("pump/", 101.5, "amps", 1.7e9)


def test_relative_times_only_sort_and_the_topic_is_the_default_name():
    assert read_pack([{"v": 2}, {"t": -5, "v": 1}]) == [Reading("topic", 1), Reading("topic", 2)]


@pytest.mark.parametrize(
    ("pack", "cause"),
    [
        ([{"v": 1, "key_": 1}], "must be understood"),
        ([{"v": 1, "bver": 11}], "newer"),
        ([{"v": "1"}], "Expected `float"),
        ([{"bn": "n" * 2000}], "base name"),
        ({"v": 1}, "Expected `array`"),
    ],
)
def test_invalid_packs_are_refused(pack, cause):
    with pytest.raises(BadMessage, match=cause):
        read_pack(pack)
