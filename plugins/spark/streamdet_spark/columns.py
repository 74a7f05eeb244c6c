"""Validate a DataFrame's columns before any job runs, and cast them to the decoder's types."""

from collections.abc import Sequence

from pyspark.sql import Column, DataFrame, types
from pyspark.sql import functions as sql

from streamdet import StreamdetError

_TIMESTAMP_TYPES = types.TimestampType, types.TimestampNTZType
_TEXT_TYPES = types.StringType, types.BinaryType


def select_payload_columns(frame: DataFrame) -> list[Column]:
    value = (
        _select_column(frame, "value", _TEXT_TYPES, "bytes or text").cast("binary").alias("value")
    )
    return [value, _select_stream(frame)] if "stream" in frame.columns else [value]


def select_field_columns(frame: DataFrame, has_order: bool) -> list[Column]:
    if "samples" not in frame.columns and "value" in frame.columns:
        raise StreamdetError("there is no column `samples`; for payloads in `value`, give `format`")
    selected = [_select_stream(frame), _select_samples(frame)]
    if "index" in frame.columns:
        selected.append(_select_column(frame, "index", (types.IntegralType,), "integers"))
    if "time" in frame.columns:
        time = _select_column(
            frame, "time", (types.NumericType, *_TIMESTAMP_TYPES), "seconds or timestamps"
        )
        time = time.cast("timestamp") if _has_type(frame, "time", _TIMESTAMP_TYPES) else time
        selected.append(time.cast("double").alias("time"))
    if not (has_order or {"index", "time"} & set(frame.columns)):
        raise StreamdetError("rows have no order in Spark: give `order`, or `index` or `time`")
    if "dtype" in frame.columns:
        selected.append(_select_column(frame, "dtype", (types.StringType,), "text"))
    elif _has_type(frame, "samples", (types.BinaryType,)):
        raise StreamdetError('`samples` are bytes, which need a column `dtype`, such as "<f4"')
    return selected


def select_rank_columns(frame: DataFrame, order: Sequence[str]) -> list[Column]:
    """Cast the `order` columns to integers or doubles, named `rank0`, `rank1` and so on."""
    selected: list[Column] = []
    for name in order:
        rank = _select_column(
            frame, name, (types.NumericType, *_TIMESTAMP_TYPES), "numbers or timestamps"
        )
        if _has_type(frame, name, _TIMESTAMP_TYPES):
            rank = sql.unix_micros(rank.cast("timestamp"))
        elif not _has_type(frame, name, (types.IntegralType,)):
            rank = rank.cast("double")
        selected.append(rank.alias(f"rank{len(selected)}"))
    return selected


def _select_stream(frame: DataFrame) -> Column:
    """Cast to bytes, because Arrow requires valid UTF-8 in strings and Spark does not."""
    name = _select_column(frame, "stream", (*_TEXT_TYPES, types.IntegralType), "text or integers")
    return name.cast("string").cast("binary").alias("stream")


def _select_samples(frame: DataFrame) -> Column:
    expected = "numbers, arrays of them, arrays of rows, or bytes"
    accepted = types.NumericType, types.ArrayType, types.BinaryType
    samples = _select_column(frame, "samples", accepted, expected)
    if isinstance(element_type := frame.schema["samples"].dataType, types.BinaryType):
        return samples
    cast = "double"
    for _ in range(2):
        if isinstance(element_type, types.ArrayType):
            element_type, cast = element_type.elementType, f"array<{cast}>"
    if not isinstance(element_type, types.NumericType):
        raise _build_type_error(frame, "samples", expected)
    return samples.cast(cast).alias("samples")


def _select_column(
    frame: DataFrame, name: str, accepted: tuple[type, ...], expected: str
) -> Column:
    if name not in frame.columns:
        raise StreamdetError(f"there is no column `{name}` among {', '.join(frame.columns)}")
    if not _has_type(frame, name, accepted):
        raise _build_type_error(frame, name, expected)
    return sql.col("`" + name.replace("`", "``") + "`")


def _has_type(frame: DataFrame, name: str, accepted: tuple[type, ...]) -> bool:
    return isinstance(frame.schema[name].dataType, accepted)


def _build_type_error(frame: DataFrame, name: str, expected: str) -> StreamdetError:
    actual = frame.schema[name].dataType.simpleString()
    return StreamdetError(f"the column `{name}` must hold {expected}, not {actual}")
