"""Finds or creates the project's tpukit-managed bucket for staged data."""

import os
import re
import secrets
from typing import Any

from tpukit.console import log_info
from tpukit.errors import StorageError
from tpukit.storage import gcs, gcs_errors
from tpukit.storage.retry import call_with_retries

DATASETS_PREFIX = "tpukit-datasets"
EXPIRY_DAYS = 30
MANAGED_BUCKET_LABELS = {"made-by": "tpukit"}
MANAGED_BUCKET_NAME_PATTERN = re.compile(r"tpukit-[0-9a-f]{20}")
EXISTING_BUCKET_HINT = 'Or use an existing bucket: pass bucket="my-bucket", or set TPUKIT_BUCKET.'


def get_tpu_region() -> str | None:
    """Returns the TPU's region from the zone environment variables, or None if they are unset."""
    zone = os.environ.get("TPU_ZONE") or os.environ.get("CLOUDSDK_COMPUTE_ZONE")
    return zone.rpartition("-")[0] if zone else None


def find_managed_bucket(client: Any, region: str | None) -> str | None:
    """Returns the name of a managed bucket in the project of `client` and in `region`, or None.

    A `region` of None matches any region. Only the project's bucket listing is trusted, because
    a bucket with a matching name may belong to a third party.
    """

    @gcs_errors.translate_gcs_errors(client.project)
    def list_buckets() -> list[Any]:
        return list(client.list_buckets(prefix="tpukit-", retry=None))

    matching_names = (
        bucket.name
        for bucket in call_with_retries(list_buckets)
        if MANAGED_BUCKET_LABELS.items() <= bucket.labels.items()
        and (region is None or bucket.location.lower() == region)
    )
    return min(matching_names, default=None)


def find_or_create_bucket(region: str | None) -> str:
    """Returns the name of the managed bucket in `region`, creating the bucket if necessary."""
    if not gcs.get_credentials_and_project()[1]:
        raise StorageError(
            "The data needs a bucket, and no Google Cloud project is set to create one in.\n"
            'Set one with: os.environ["GOOGLE_CLOUD_PROJECT"] = "my-project"\n'
            + EXISTING_BUCKET_HINT
        )
    client = gcs.create_client()
    try:
        return find_managed_bucket(client, region) or _create_bucket(client, region)
    except OSError as error:
        raise StorageError(
            f"Can't find or create a bucket in the project {client.project}: {error.strerror}.\n"
            "The project needs billing, and your account needs roles/storage.admin there.\n"
            + EXISTING_BUCKET_HINT
        ) from error


def _create_bucket(client: Any, region: str | None) -> str:
    """Creates a private managed bucket in `region` using `client`, and returns its name."""
    bucket = client.bucket(f"tpukit-{secrets.token_hex(10)}")
    bucket.labels = MANAGED_BUCKET_LABELS
    bucket.iam_configuration.uniform_bucket_level_access_enabled = True
    bucket.iam_configuration.public_access_prevention = "enforced"
    bucket.soft_delete_policy.retention_duration_seconds = 0  # Soft-deleted data is billed.
    # Only staged objects have a custom time, and each use renews it.
    bucket.add_lifecycle_delete_rule(
        days_since_custom_time=EXPIRY_DAYS, matches_prefix=[f"{DATASETS_PREFIX}/"]
    )
    with gcs_errors.translate_gcs_errors(client.project):
        client.create_bucket(bucket, location=region)
    log_info(
        f"Created the private bucket gs://{bucket.name} in the project {client.project} "
        f"({region or 'US'}). Staged data expires within {EXPIRY_DAYS} days of its last use. "
        f"To remove the bucket: gcloud storage rm --recursive gs://{bucket.name}"
    )
    return bucket.name


def format_grant_command(bucket_name: str) -> str:
    """Returns the gcloud command that grants a TPU read access to the bucket `bucket_name`.

    A TPU authenticates as a service account, not as the user.
    """
    try:
        project_number = (
            gcs.create_client().get_bucket(bucket_name, retry=None, timeout=10).project_number
        )
    except Exception:  # The command is still useful with a placeholder.
        project_number = None
    return (
        f"gcloud storage buckets add-iam-policy-binding gs://{bucket_name} "
        "--role=roles/storage.objectViewer "
        f"--member=serviceAccount:service-{project_number or 'PROJECT_NUMBER'}"
        "@cloud-tpu.iam.gserviceaccount.com"
    )
