"""Reads the credentials that Google's Cloud Storage client selects by default."""

from typing import Any

from google.cloud import storage


def get_default_client_credentials() -> Any:
    """Returns the credentials of a client that is given none, which Kaggle's add-on patches in."""
    return storage.Client(project=None, credentials=None)._credentials
