from pathlib import Path

from tpukit.storage import gcs


def read_directory_tree(root):
    """Maps each file under `root` to its contents, and each empty directory to `None`."""
    return {
        path.relative_to(root).as_posix(): path.read_bytes() if path.is_file() else None
        for path in Path(root).rglob("*")
        if path.is_file() or not any(path.iterdir())
    }


def upload_object(bucket, name, data, encoding=None):
    blob = gcs.create_client().bucket(bucket).blob(name)
    blob.content_encoding = encoding
    blob.upload_from_string(data)
    return f"gs://{bucket}/{name}"
