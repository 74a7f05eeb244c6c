"""An event as one line of text, in which a sender's stream name cannot act as markup."""

import re
from typing import Any

_HEALTH_SUMMARIES = {
    "gap": "samples were lost.",
    "silent": "no samples are arriving.",
    "resumed": "samples are arriving again.",
}
_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
# Chat services find mentions and links even in plain text.
_MARKUP_STARTS = re.compile(r"[@<]|\](?=\()|:(?=//)|(?<=www)(?=\.)", re.IGNORECASE)
_ZERO_WIDTH_SPACE = "\u200b"


def format_summary(event: Any) -> str:
    summary = event.summary or f"{event.stream}: {_HEALTH_SUMMARIES.get(event.event, event.event)}"
    return _MARKUP_STARTS.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", _CONTROL_CHARACTERS.sub(" ", summary))
