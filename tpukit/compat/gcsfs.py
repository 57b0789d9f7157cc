"""Disables the retries of gcsfs, which have a fixed count and log the token server's response."""

import inspect

from gcsfs.core import GCSFileSystem


class NoRetryGCSFileSystem(GCSFileSystem):
    """A `GCSFileSystem` that attempts each request once."""

    cachable = False  # forked processes would inherit a cached instance, which cannot work there
    _request = inspect.unwrap(GCSFileSystem._request)
