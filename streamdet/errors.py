"""The exceptions that streamdet raises on purpose."""


class StreamdetError(ValueError):
    """Input that streamdet cannot use. The message names the cause."""


class BadMessage(StreamdetError):
    """One message that the engine counts, logs and skips."""
