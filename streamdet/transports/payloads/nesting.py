"""The limit on how deeply a payload's lists and objects may be nested."""

import numpy as np

from streamdet.errors import BadMessage

MAX_DEPTH = 1024
"""Each level takes at least one byte, so a payload of up to this many bytes needs no check."""
TOO_DEEP = f"its lists and objects are nested more than {MAX_DEPTH} levels deep"

_BLOCK_BYTES = 2**15
_NON_STRUCTURAL = bytes(set(range(256)) - set(b'[]{}"'))
_DEPTH_CHANGES = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)

# MessagePack's type codes. Any other code is a value of one byte, or has its length in the code.
_FIXED_BYTES = {0xCA: 4, 0xCB: 8, 0xD4: 2, 0xD5: 3, 0xD6: 5, 0xD7: 9, 0xD8: 17}
_FIXED_BYTES |= {code: 2 ** (code % 4) for code in range(0xCC, 0xD4)}
_FIXED_BYTES |= {code: code - 0xA0 for code in range(0xA0, 0xC0)}
_FIXED_ITEMS = {0x80 + count: 2 * count for count in range(16)}
_FIXED_ITEMS |= {0x90 + count: count for count in range(16)}
_LENGTH_BYTES = {0xC4: 1, 0xC5: 2, 0xC6: 4, 0xC7: 1, 0xC8: 2, 0xC9: 4, 0xD9: 1, 0xDA: 2, 0xDB: 4}
_LENGTH_BYTES |= {0xDC: 2, 0xDD: 4, 0xDE: 2, 0xDF: 4}
_ITEMS_PER_ENTRY = {0xDC: 1, 0xDD: 1, 0xDE: 2, 0xDF: 2}
_EXTENSIONS = 0xC7, 0xC8, 0xC9


def check_json_depth(payload: bytes) -> None:
    """Raise BadMessage if `payload` is nested more than MAX_DEPTH levels. It need not be valid."""
    if payload.find(b"[") == payload.rfind(b"[") and payload.find(b"{", 1) < 0:
        return
    if payload.count(b"[") + payload.count(b"{") <= MAX_DEPTH:
        return
    unescaped = payload.replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = np.frombuffer(unescaped.translate(None, _NON_STRUCTURAL), np.uint8)
    depth = quote_count = 0
    for start in range(0, len(structure), _BLOCK_BYTES):
        block = structure[start : start + _BLOCK_BYTES]
        quote_counts = quote_count + np.cumsum(block == ord('"'))
        depths = depth + np.cumsum(_DEPTH_CHANGES[block] * (quote_counts % 2 == 0))
        if depths.max() > MAX_DEPTH:
            raise BadMessage(TOO_DEEP)
        depth, quote_count = depths[-1], quote_counts[-1]


def check_msgpack_depth(payload: bytes, skipped: memoryview, max_values: int) -> None:
    """Raise BadMessage if valid MessagePack exceeds MAX_DEPTH levels or `max_values` values.

    `skipped` is the encoding of one value in `payload`, which the caller checks itself.
    """
    skipped_offset, offset = payload.find(skipped), 0
    remaining_counts = [1]  # of the items in each open container
    for _ in range(max_values):
        remaining_counts[-1] -= 1
        if offset == skipped_offset:
            offset += len(skipped)
        else:
            offset, item_count = _read_header(payload, offset)
            if item_count is not None:
                if len(remaining_counts) > MAX_DEPTH:
                    raise BadMessage(TOO_DEEP)
                remaining_counts.append(item_count)
        while not remaining_counts[-1]:
            remaining_counts.pop()
            if not remaining_counts:
                return
    raise BadMessage(f"its fields other than `samples` hold more than {max_values} values")


def _read_header(payload: bytes, offset: int) -> tuple[int, int | None]:
    """The offset of the next value, and the item count if the one at `offset` is a container."""
    code, offset = payload[offset], offset + 1
    if code not in _LENGTH_BYTES:
        return offset + _FIXED_BYTES.get(code, 0), _FIXED_ITEMS.get(code)
    end = offset + _LENGTH_BYTES[code]
    length = int.from_bytes(payload[offset:end])
    if code in _ITEMS_PER_ENTRY:
        return end, length * _ITEMS_PER_ENTRY[code]
    return end + length + (code in _EXTENSIONS), None
