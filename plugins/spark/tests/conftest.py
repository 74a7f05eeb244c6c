import pytest
from streamdet_spark.local import cluster

import fleet

_FAST_START_OPTIONS = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"


@pytest.fixture(scope="session")
def spark(expected):  # `expected` compiles the kernels before the executors start.
    settings = {
        "spark.driver.extraJavaOptions": _FAST_START_OPTIONS,
        "spark.executor.extraJavaOptions": _FAST_START_OPTIONS,
        "spark.sql.execution.arrow.maxRecordsPerBatch": "50",  # Each stream spans several.
        "spark.sql.streaming.noDataMicroBatches.enabled": "false",
        "spark.locality.wait": "0",
    }
    with cluster(2, settings) as spark:
        yield spark


@pytest.fixture(scope="session")
def messages():
    return fleet.simulate_messages()


@pytest.fixture(scope="session")
def expected(messages):
    events = fleet.detect_with_engine(messages)
    assert {event["event"] for event in events} == {"start", "end", "gap"}
    assert len({event["stream"] for event in events}) == 8
    return events
