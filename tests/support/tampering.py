"""Mutations of a model or detector file. They share no code with the loader."""

import io
import json
import zipfile

import numpy as np
from hypothesis import strategies as st

HEADER = "streamdet.json"
_INTEGERS = [0, 1, -1, 2, 3, 17, 65, 201, 10**6, 2**31, 2**52, 2**63 - 1]
_FLOATS = [0.0, -1.0, 0.5, 1.0, 5e-324, 1e-199, 1e-99, 2e-8, 50.0, 9e7, -9e7, 1e49, -1e99, 1e199]
_JSON = st.sampled_from([*_INTEGERS, *_FLOATS, 1e308, 10**400, None, True, "", "nan", [], [[]], {}])
_STAGES = "transform", "feature", "whitener", "drift", "envelope", "decimation", "shape-distance"
_NAMES = st.sampled_from(["ar", "kde", "ladder", *_STAGES, "detector", "cusum", "typicality"])
_DTYPES = ["?", "i1", "u8", ">i4", "f2", "f4", ">f8", "g", "c16", "O", "U3", "S3", "M8[s]", "f8,f8"]


def encode_npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def read_members(path):
    with zipfile.ZipFile(path) as archive:
        return {member: archive.read(member) for member in archive.namelist()}


def write_members(path, members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for member, content in members.items():
            archive.writestr(member, content)
    return path


def mutate_bytes(draw, content):
    index = draw(st.integers(0, max(len(content) - 1, 0)))
    new = draw(st.binary(max_size=4))
    return content[:index] + new + content[index + draw(st.sampled_from([len(new), 1, 10**9])) :]


def mutate_header(draw, content):
    header = json.loads(content)
    entries = list(_iterate_entries(header["parts"][0] if draw(st.booleans()) else header))
    container, key = draw(st.sampled_from(entries))
    match draw(st.sampled_from(["set", "set", "drop", "repeat"])):
        case "set":
            container[key] = draw(_JSON | _NAMES if isinstance(container[key], str) else _JSON)
        case "drop":
            del container[key]
        case "repeat":
            container[key] = (
                container[key] * 2 if isinstance(container[key], list) else [container[key]]
            )
    return json.dumps(header).encode()


def _iterate_entries(container):
    for key in container if isinstance(container, dict) else range(len(container)):
        yield container, key
        if isinstance(container[key], dict | list):
            yield from _iterate_entries(container[key])


def mutate_array(draw, content):
    array = np.load(io.BytesIO(content))
    change = draw(st.sampled_from(["one", "one", "all", "length", "axes", "dtype"]))
    if change in ("one", "all") and array.size:
        values = {"f": [*_FLOATS, np.nan, np.inf], "U": ["ladder", "ar", ""]}.get(array.dtype.kind)
        index = draw(st.integers(0, array.size - 1)) if change == "one" else slice(None)
        with np.errstate(all="ignore"):
            array.flat[index] = draw(st.sampled_from(values or _INTEGERS))
    elif change == "length" and array.size and array.ndim:
        axis = draw(st.integers(0, array.ndim - 1))
        length = array.shape[axis]
        length = draw(st.sampled_from([0, 1, length - 1, length + 1, 2 * length]))
        array = array.take(np.arange(length), axis, mode="wrap")
    elif change == "dtype":
        dtype = draw(st.sampled_from(_DTYPES))
        with np.errstate(all="ignore"):
            array = np.ones(array.shape, dtype) if array.dtype.kind == "U" else array.astype(dtype)
    else:
        shapes = [array[None], array[..., None], array.ravel(), array.T, array.squeeze()]
        array = draw(st.sampled_from([*shapes, np.array(1), np.zeros((10**9, 0))]))
    return encode_npy(array)


def mutate_members(draw, members):
    """Each member is changed at most once, so that each change starts from a valid one."""
    members = dict(members)
    names = st.sampled_from(list(members)) | st.just(HEADER)
    for name in draw(st.lists(names, min_size=1, max_size=3, unique=True)):
        mutate = mutate_header if name == HEADER else mutate_array
        members[name] = draw(st.sampled_from([mutate] * 7 + [mutate_bytes]))(draw, members[name])
    return members
