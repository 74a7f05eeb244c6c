"""The tests of brokers, on RabbitMQ. pytest collects this file only by name: run .ci/rabbitmq."""

import asyncio
import shutil

import pytest
from test_crashes import (  # noqa: F401
    test_kills_and_broker_restarts_change_no_detection,
    test_kills_during_a_backlog_change_no_detection_without_indexes,
)
from test_mqtt_limits import test_an_oversized_event_is_refused_and_the_rest_follow  # noqa: F401
from test_mqtt_sessions import (  # noqa: F401
    sources,
    test_a_changed_topic_is_unsubscribed,
    test_a_restart_repeats_and_drops_nothing,
    test_a_small_window_needs_no_checkpoints_and_survives_a_crash,
    test_lost_acknowledgements_repeat_nothing,
)

from support.homeassistant import make_event, open_homeassistant_sink
from support.prerequisites import skip_or_fail
from support.rabbitmq import run_rabbitmq
from support.transports import TroubleRecorder, run_async

MAX_PACKET_SIZE = 100_000


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    if (program := shutil.which("rabbitmq-server")) is None:
        skip_or_fail("rabbitmq-server is not on PATH")
    config = f"mqtt.max_packet_size_authenticated = {MAX_PACKET_SIZE}\n"
    with run_rabbitmq(program, tmp_path_factory.mktemp("rabbitmq"), config) as broker:
        yield broker


@pytest.fixture
def size_limit(broker):
    return MAX_PACKET_SIZE


@run_async
async def test_the_shorter_session_expiry_is_reported(broker, sources):  # noqa: F811
    await sources.open(session_expiry=86400, client_id="one-day")
    assert not sources.troubles
    await sources.open(session_expiry=86401, client_id="longer")
    assert sources.troubles == {"broker limits": 1} and "86400 s" in sources.troubles.causes
    sources.close()


@run_async
async def test_home_assistant_sensors_turn_off_after_a_restart(broker):
    def read_states():
        with broker.client([(f"streamdet/sensors/pump/{n}", 0) for n in range(20)]) as (_, queue):
            return [queue.get(timeout=20)["state"] for _ in range(20)]

    host = TroubleRecorder().host(detectors=lambda: ["pump"])
    sink = open_homeassistant_sink(broker, host)
    for number in range(20):
        await sink.deliver(make_event("start", str(number)))
    assert await sink.close(20)
    assert await asyncio.to_thread(read_states) == ["ON"] * 20
    sink = open_homeassistant_sink(
        broker, host._replace(episodes=lambda: [make_event("start", "0")])
    )
    await sink.deliver(make_event("gap", "0"))
    assert await sink.close(20)
    assert sorted(await asyncio.to_thread(read_states)) == ["OFF"] * 19 + ["ON"]
