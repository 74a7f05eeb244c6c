"""The TLS client context of every transport."""

import ssl
from pathlib import Path

from streamdet.errors import StreamdetError


def create_tls_context(ca_file: Path | None) -> ssl.SSLContext:
    """Verify servers against the certificates in `ca_file`, or else the system's."""
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except OSError:
        raise StreamdetError("`ca_file` holds no PEM certificate") from None
    # Strict mode requires extensions, such as keyUsage in a CA, that the commands in
    # mosquitto-tls(7) do not add. Signatures, dates, CA constraints and the name are still checked.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context
