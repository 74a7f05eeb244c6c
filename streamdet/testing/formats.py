"""The contract of a payload format. Each check takes a format, and valid payloads."""

import random
from collections.abc import Callable, Iterator, Sequence
from itertools import chain

from streamdet.errors import BadMessage
from streamdet.transports.payloads import Decoded, Format, Message, Reading

_MALFORMED = (
    b"",
    b"null",
    b"[]",
    b"{}",
    b"[[]]",
    b'"',
    b"\xff",
    b"1e999",
    b"9" * 5000,
    b"[" * 100_000,
)


def _decode_payload(format: Format, payload: bytes, topic: str = "topic") -> list[Decoded]:
    try:
        items = list(format.read(topic, payload))
    except BadMessage as bad_message:
        return [bad_message]
    except Exception as error:
        raise AssertionError(f"{payload[:200]!r} raises {error!r}, not BadMessage") from error
    for item in items:
        if not isinstance(item, BadMessage):
            assert isinstance(item, Message | Reading), f"read returns {item!r}"
            assert isinstance(item.stream, str) and isinstance(item.time, int | float | None), item
        if isinstance(item, Message):
            assert len(item.values) % (8 * max(item.width, 1)) == 0, "values must be whole rows"
        elif isinstance(item, Reading):
            assert isinstance(item.value, int | float) and isinstance(item.channel, str), item
    return items


def _generate_mutations(payload: bytes) -> Iterator[bytes]:
    generator = random.Random(0)
    for _ in range(200):
        index = generator.randrange(len(payload))
        patch = generator.choice([generator.randbytes(1), generator.choice(_MALFORMED)])
        yield payload[:index]
        yield payload[:index] + patch + payload[index + generator.randrange(4) :]


def check_valid_payloads(format: Format, payloads: Sequence[bytes]) -> None:
    assert payloads, "give at least one payload"
    for payload in payloads:
        items = _decode_payload(format, payload)
        assert items and not any(isinstance(item, BadMessage) for item in items), (payload, items)


def check_malformed_payloads(format: Format, payloads: Sequence[bytes]) -> None:
    """They may raise only BadMessage."""
    for payload in chain(_MALFORMED, payloads, *map(_generate_mutations, payloads)):
        _decode_payload(format, payload)
        _decode_payload(format, payload, topic="")


def check_decoding_is_stateless(format: Format, payloads: Sequence[bytes]) -> None:
    """So that a replay gives the same events."""
    first = [repr(_decode_payload(format, payload)) for payload in payloads]
    assert [repr(_decode_payload(format, payload)) for payload in payloads[::-1]] == first[::-1]


CHECKS: list[Callable[[Format, Sequence[bytes]], None]] = [
    check_valid_payloads,
    check_malformed_payloads,
    check_decoding_is_stateless,
]
