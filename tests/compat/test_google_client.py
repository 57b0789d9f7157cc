import google.auth
import pytest
from google.cloud import storage
from google.oauth2.credentials import Credentials

from tpukit.compat.google_client import get_default_client_credentials

pytestmark = pytest.mark.core


def test_client_exposes_its_default_credentials(monkeypatch):
    credentials = Credentials("token")
    monkeypatch.setattr(google.auth, "default", lambda **kwargs: (credentials, "project"))
    assert storage.Client(project=None)._credentials is credentials
    assert get_default_client_credentials() is credentials
