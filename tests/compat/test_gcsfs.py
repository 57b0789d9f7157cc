import pytest
from gcsfs.core import GCSFileSystem
from gcsfs.retry import HttpError

from tpukit.compat.gcsfs import NoRetryGCSFileSystem

pytestmark = [pytest.mark.keras, pytest.mark.core]


def test_failed_request_is_not_retried(gcs, bucket):
    assert GCSFileSystem._request.__wrapped__ is NoRetryGCSFileSystem._request
    gcs.fault_hook = lambda *_: 503
    with pytest.raises(HttpError):
        NoRetryGCSFileSystem(token="anon").cat_file(f"{bucket}/a", 0, 1)
    assert len(gcs.requests) == 1
