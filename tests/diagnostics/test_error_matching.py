import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import tpukit
from tpukit import environment
from tpukit.storage import gcs_errors

FIX_FRAGMENT_BY_ERROR = {
    "UnimplementedError: {{function_node __inference_f_1}} File system scheme '[local]' not\n"
    "  implemented (file: '/content/a.tfrec')": "prepare_dataset",
    "\x1b[0;31mAbortedError\x1b[0m: RecvTensor expects a different device incarnation: 1 vs. 2.": (
        "SafeCheckpoint"
    ),
    "UnavailableError: Socket closed\nAdditional GRPC error information": "SafeCheckpoint",
    "AlreadyExistsError: There appears to be a concurrent caching iterator running - cache "
    "lockfile already exists ('cache_0.lockfile').": "delete the .lockfile",
    "UnknownError: drive/Colab Notebooks/saved_model/m.data; Input/output error": "local disk",
    "OSError: [Errno 107] Transport endpoint is not connected: '/content/drive/My Drive'": (
        'drive.mount("/content/drive", force_remount=True)'
    ),
    "  saver.save(sess, path)\n  graph_def.SerializeToString()\nMemoryError": "Checkpointer",
    "AssertionError: Some Python objects were not bound to checkpointed values, likely due to "
    "changes in the Python program: [<tf.Variable 'dense/kernel/m:0'": "tpukit export",
    "PermissionDeniedError: Error executing an HTTP request: HTTP response code 403 with body "
    "'service-42@cloud-tpu.iam.gserviceaccount.com does not have storage.objects.get access' "
    "when reading gs://lab-data/a.tfrec": "gs://lab-data --role=roles/storage.objectViewer "
    "--member=serviceAccount:service-42@",
}


@pytest.mark.parametrize("message", FIX_FRAGMENT_BY_ERROR, ids=range(len(FIX_FRAGMENT_BY_ERROR)))
def test_explain_matches_verbatim_error_messages(message):
    assert FIX_FRAGMENT_BY_ERROR[message] in tpukit.explain(message).fix


def test_explain_matches_chained_exception():
    error = RuntimeError("saving failed")
    error.__cause__ = OSError(5, "Input/output error", "/content/drive/MyDrive/a")
    assert "quota" in tpukit.explain(error).cause


@pytest.mark.parametrize(
    "message",
    [
        "",
        "KeyError: 'loss'",
        "MemoryError",
        "HTTP 403",
        "[Errno 5] Input/output error: '/mnt/usb'",
        "Socket closed",
    ],
)
def test_unknown_error_returns_none(message):
    assert tpukit.explain(message) is None


TPU_INIT_ERROR_PREFIX = "RuntimeError: Unable to initialize backend 'tpu': "
HTTP_ERROR_PREFIX = "PermissionDeniedError: Error executing an HTTP request: HTTP response code "
CPU_FALLBACK_WARNING = (
    "A Google TPU may be present on this machine, but either a TPU-enabled jaxlib or libtpu is "
    "not installed. Falling back to cpu."
)
TPU_ACCOUNT = "service-42@cloud-tpu.iam.gserviceaccount.com"
INSTALL_JAX_COMMAND = '%pip install -U "jax[tpu]"'
USE_JAX_SNIPPET = 'os.environ["KERAS_BACKEND"] = "jax"'

# Maps a public issue to an excerpt of its error and an expected fragment of the explanation.
# Accounts, projects and paths are anonymized. A key without "#" describes a different source.
REPORTED_ERRORS = {
    "jax#22070": (
        f"{TPU_INIT_ERROR_PREFIX}ABORTED: The TPU is already in use by process with pid "
        f"176028. Not attempting to load libtpu.so in this process.\n{CPU_FALLBACK_WARNING}",
        "ps -fp 176028",
    ),
    "gvisor#11545": (
        f"{TPU_INIT_ERROR_PREFIX}UNKNOWN: TPU initialization failed: open(/dev/vfio/1): "
        "Device or resource busy: Device or resource busy; Couldn't open iommu group "
        "/dev/vfio/1",
        "Another process",
    ),
    "xla#3947": ("PERMISSION_DENIED: open(/dev/accel0)", "Another process"),
    "xla#3214": ("libtpu.so already in used by another process.", "Another process"),
    "transformers#28204": (
        "RuntimeError: Bad StatusOr access: UNKNOWN: TPU initialization failed: Invalid "
        "--2a886c8_slice_builder_worker_addresses specified. Expected 4 worker addresses, got 1.",
        "TPU_PROCESS_ADDRESSES",
    ),
    "jax#18780": ("XlaRuntimeError: NOT_FOUND: No ba16c7433 device found.", "no TPU chips"),
    "EasyDeL#111": (
        f"{TPU_INIT_ERROR_PREFIX}INTERNAL: Failed to get global TPU topology.",
        "--worker=all",
    ),
    "RecML#9": (CPU_FALLBACK_WARNING, INSTALL_JAX_COMMAND),
    "mesh-transformer-jax#242": ("No GPU/TPU found, falling back to CPU.", INSTALL_JAX_COMMAND),
    "jax 0.12 with no libtpu": (
        "RuntimeError: Backend 'tpu' failed to initialize: INTERNAL: Failed to open libtpu.so: "
        "libtpu.so: cannot open shared object file: No such file or directory.",
        INSTALL_JAX_COMMAND,
    ),
    "weathernext#185": (
        "Unexpected PJRT_Plugin_Attributes_Args size: expected 32, got 24. The plugin is likely "
        "built with a later version than the framework.",
        "versions",
    ),
    "xla#6949": (
        "tpu_status status: INVALID_ARGUMENT: Mismatched PJRT plugin PJRT API version (0.47) and "
        "framework PJRT API version 0.40).",
        "versions",
    ),
    "jax#29989": (
        "cloud_tpu_init failed: AttributeError(\"module 'libtpu' has no attribute "
        "'get_library_path'\")",
        "versions",
    ),
    "weathernext#48": (
        "RuntimeError: jaxlib is version 0.3.25, but this version of jax requires version >= 0.4",
        "jax and jaxlib",
    ),
    "jax#17638": (
        "RuntimeError: jaxlib version 0.4.14 is newer than and incompatible with jax version 0.4.6",
        "jax and jaxlib",
    ),
    "vision_transformer#146": (
        "RuntimeError: Requested backend tpu_driver, but it failed to initialize: NOT_FOUND",
        "retired",
    ),
    "os.environ on a TPU VM": ("KeyError: 'COLAB_TPU_ADDR'", "retired"),
    "tensorflow#70827": ("ValueError: Please provide a TPU Name to connect to.", USE_JAX_SNIPPET),
    "tensorflow#96203": (
        "InvalidArgumentError: No OpKernel was registered to support Op 'ConfigureDistributedTPU' "
        "used by {{node ConfigureDistributedTPU}} with these attrs",
        "no TPU support",
    ),
    "docker-python#1499": ("No TPU platform found. Platform manager status: OK", USE_JAX_SNIPPET),
    "gsoc-wav2vec2#11": (
        'There is no more capacity in the zone "europe-west4-a"; you can try in another zone '
        "where Cloud TPU Nodes are offered",
        "queued-resources",
    ),
    "marin#1612": (
        "Quota limit 'TPUV6EPreemptiblePerProjectPerRegionForTPUAPI' has been exceeded. Limit: 0",
        "TPU quota",
    ),
    "LWM#60": (
        "XlaRuntimeError: RESOURCE_EXHAUSTED: XLA:TPU compile permanent error. Ran out of memory "
        "in memory space hbm. Used 21.95G of 15.48G hbm.\n Exceeded hbm capacity by 6.47G.",
        "Halve batch_size",
    ),
    "diffusers#8358": (
        "XlaRuntimeError: RESOURCE_EXHAUSTED: Error allocating device buffer: Attempting to "
        "allocate 4.39G. That was not possible. There are 2.30G free.; (0x0x0_HBM0)",
        "ModelParallel",
    ),
    "xla#1735": (
        "Attempting to reserve 3.95G at the bottom of memory. That was not possible. There are "
        "1.92G free, 0B reserved, and 1.92G reservable.;",
        "Halve batch_size",
    ),
    "openpi#607": (
        "ValueError: One of device_put args was given the sharding of NamedSharding(mesh=Mesh("
        "'batch': 4, 'fsdp': 1), spec=PartitionSpec(('batch', 'fsdp'),), memory_kind=device), "
        "which implies that the global size of its dimension 0 should be divisible by 4, but it "
        "is equal to 19 (full shape: (19, 10, 32))",
        "drop_remainder=True",
    ),
    "jax 0.12 with a partial last batch": (
        "IndivisibleError: One of device_put args was given the sharding NamedSharding(mesh=Mesh("
        "'batch': 8, axis_types=(Auto,)), spec=P('batch', None), memory_kind=device) implies that "
        "array axis 0 is partitioned 8 times, but the dimension size is 4 (full shape: (4, 2)",
        "drop_remainder=True",
    ),
    "the same message for a weight": (
        "ValueError: One of device_put args was given the sharding of NamedSharding(mesh=Mesh("
        "'data': 1, 'model': 2), spec=PartitionSpec('model', 'data', None)), which implies that "
        "the global size of its dimension 0 should be divisible by 2, but it is equal to 1",
        "layout_map",
    ),
    "grok-1#248": (
        "ValueError: Number of devices 1 must equal the product of mesh_shape (1, 8)",
        "list_devices",
    ),
    "keras 3.16 with a wrong mesh": (
        "ValueError: Shape does not match the number of devices. Received: shape=(1, 4); "
        "devices.shape=(8,)",
        "list_devices",
    ),
    "jax 0.12 on two devices": (
        "ValueError: Received incompatible devices for jitted computation. Got argument a",
        "before you build",
    ),
    "jax 0.12 initialized early": (
        "RuntimeError: jax.distributed.initialize() must be called before any JAX calls that "
        "might initialise the XLA backend.",
        "jax.devices()",
    ),
    "keras#20936": ("Array has been deleted", "jax_state_sync"),
    "jax 0.12 with an if": (
        "TracerBoolConversionError: Attempted boolean conversion of traced array with shape bool[]",
        "keras.ops.cond",
    ),
    "jax 0.12 with NumPy": (
        "TracerArrayConversionError: The numpy.ndarray conversion method __array__() was called "
        "on traced array with shape int32[]",
        "instead of NumPy",
    ),
    "jax 0.12 with int": (
        "ConcretizationTypeError: Abstract tracer value encountered where concrete value is "
        "expected: traced array with shape int32[]",
        "instead of NumPy",
    ),
    "jax 0.12 with a mask": (
        "NonConcreteBooleanIndexError: Array boolean indices must be concrete; got bool[2]",
        "keras.ops.where(mask",
    ),
    "colabtools#1886": (
        "UnavailableError: {{function_node __inference_train_function_34573}} failed to connect "
        "to all addresses\nAdditional GRPC error information from remote target "
        "/job:localhost/replica:0/task:0/device:CPU:0:\n\t [[{{node IteratorGetNext}}]]",
        "generator",
    ),
    "colabtools#5531": (
        "MessageError: Error: credential propagation was unsuccessful\nValueError: mount failed",
        "same account",
    ),
    "open_in_colab#11": ("ValueError: mount failed: invalid oauth code", "didn't mount"),
    "fast-stable-diffusion#1668": (
        "    181       raise ValueError('Mountpoint must not be a symlink')\n"
        "--> 183       raise ValueError('Mountpoint must not already contain files')\n\n"
        "ValueError: Mountpoint must not already contain files",
        "!mv /content/drive",
    ),
    "Torrent-To-Google-Drive-Downloader#12": (
        "ValueError: Mountpoint must not contain a space.",
        "entire Drive",
    ),
    "colabtools#3962": (
        "ConnectionAbortedError: [Errno 103] Software caused connection abort: "
        "'/content/drive/MyDrive/a.jpg'",
        "force_remount",
    ),
    "colabtools#1514": (
        "Archive:  /content/drive/MyDrive/a.zip\nfile #1:  bad zipfile offset (lseek):  0",
        "extract=True",
    ),
    "pytorch/xla#9524": (
        "RESOURCE_EXHAUSTED: XLA:TPU compile permanent error. Ran out of memory in memory space "
        "vmem. Used 32.42M of 16.00M vmem. Exceeded vmem capacity by 16.42M",
        "VMEM",
    ),
    "colabtools#5325": ("A Google Drive quota has been exceeded", "Trash"),
    "colabtools#479": ("google drive timeout", 'prepare_dataset("data.zip", extract=True)'),
    "colabtools#2090": (
        "OSError: [Errno 95] Operation not supported: '/drive1/MyDrive/\"Foo\" bar.gdoc'",
        "Google Docs",
    ),
    "iPERCore#158": (
        "OSError: [Errno 95] Operation not supported: '/content/drive/MyDrive/a.jpg' -> "
        "'/content/drive/MyDrive/b.jpg'",
        "links",
    ),
    "colabtools#1163": (
        "FileNotFoundError: [Errno 2] No such file or directory: '/content/drive/My'",
        "space",
    ),
    "colabtools#3838": (
        "FileNotFoundError: [Errno 2] No such file or directory: '/content/drive/My Drive/a.png'",
        "not mounted",
    ),
    "nicMSlesions#32": ("OSError: [Errno 28] No space left on device", "df -h"),
    "notes in public repositories": (
        "OSError: [Errno 30] Read-only file system: '/kaggle/input/data'",
        "/kaggle/working",
    ),
    "gpt-neo#160": (
        f'{HTTP_ERROR_PREFIX}401 with body \'{{\n "error": {{\n "code": 401,\n '
        '"message": "Anonymous caller does not have storage.objects.get access',
        "Sign in with",
    ),
    "helionb-sdoml#9": (
        'RefreshError: ("Failed to retrieve http://metadata.google.internal/computeMetadata/v1/'
        "instance/service-accounts/default/?recursive=true from the Google Compute Engine "
        "metadata service. Status: 404",
        "Sign in with",
    ),
    "lasertagger#7": (
        f'{HTTP_ERROR_PREFIX}403 with body \'"message": "someone@example.com does not have '
        "storage.objects.get access to lab-data/a.\"'\n"
        "\t when reading metadata of gs://lab-data/a",
        "gs://lab-data --role=roles/storage.objectViewer --member=user:someone@example.com",
    ),
    "mp3-to-txt#1": (
        "Forbidden: 403 GET https://storage.googleapis.com/storage/v1/b/lab-data?projection=noAcl: "
        "bot@example.iam.gserviceaccount.com does not have storage.buckets.get access to the",
        "gs://lab-data --role=roles/storage.legacyBucketReader --member=serviceAccount:bot@",
    ),
    "colabtools#1177": (
        f'{HTTP_ERROR_PREFIX}403 with body \'"message": "{TPU_ACCOUNT} does not have '
        "storage.objects.create access to bucketname/train\"'\n"
        "\t when initiating an upload to gs://bucketname/train",
        f"--role=roles/storage.objectAdmin --member=serviceAccount:{TPU_ACCOUNT}",
    ),
    "text-to-text-transfer-transformer#1003": (
        f"Failed to get matching files on gs://lab-data/a: {HTTP_ERROR_PREFIX}403 [{TPU_ACCOUNT}]"
        f"(mailto:{TPU_ACCOUNT}) does not have storage.objects.list access",
        f"--role=roles/storage.objectViewer --member=serviceAccount:{TPU_ACCOUNT}",
    ),
    "google-cloud-python#4674": (
        "BadRequest: 400 GET https://www.googleapis.com/storage/v1/b/lab-data?projection=noAcl: "
        "Bucket is requester pays bucket but no user project provided.",
        "--billing-project",
    ),
    "python-storage#1456": (
        "Forbidden: 403 POST https://storage.googleapis.com/upload/storage/v1/b/lab-data/o: "
        "The billing account for the owning project is disabled in state absent",
        "gcloud billing projects link",
    ),
    "noscope#48": (
        "AccessDeniedException: 403 The project to be billed is associated with a closed billing "
        "account.",
        "gcloud billing projects link",
    ),
    "pages on access scopes": (
        "Forbidden: 403 GET https://storage.googleapis.com/storage/v1/b/my-bucket/o/foo.txt: "
        "Request had insufficient authentication scopes",
        "storage-full",
    ),
    "sitespeed.io#2749": (
        "Object 'lab-data/a' is subject to bucket's retention policy and cannot be deleted, "
        "overwritten or archived until 2019-11-07",
        "no retention policy",
    ),
    "curator#665": (
        "The object lab-data/a exceeded the rate limit for object mutation operations (create, "
        "update, and delete).",
        "once a second",
    ),
    "mimic-code#1944": (
        "BucketNotFoundException: 404 gs://lab-data bucket does not exist.",
        "buckets list",
    ),
    "dl4marco-bert#19": (
        'Error executing an HTTP request: HTTP response code 404 with body \'"message": "No such '
        "object: lab-data/a.tf\"'\n\t when reading metadata of gs://lab-data/a.tf",
        "gcloud storage ls gs://lab-data",
    ),
    "gcsfs#439": ("Please install gcsfs to access Google Storage", "%pip install gcsfs"),
}

SIMILAR_UNRELATED_ERRORS = [
    "XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 285212672 bytes.",
    "ResourceExhaustedError: OOM when allocating tensor with shape[64,512] on device:GPU:0",
    "torch.OutOfMemoryError: CUDA out of memory in model.save(path)",
    "An NVIDIA GPU may be present on this machine, but a CUDA-enabled jaxlib is not installed. "
    "Falling back to cpu.",
    "Unable to initialize backend 'cuda': INVALID_ARGUMENT: Mismatched PJRT plugin PJRT API "
    "version (0.54) and framework PJRT API version 0.51).",
    "Unable to initialize backend 'tpu_driver': NOT_FOUND: Unable to find driver in registry",
    "INFO: Unable to initialize backend 'tpu': INTERNAL: Failed to open libtpu.so",
    "The PJRT plugin has PJRT API version 0.94. The framework PJRT API version is 0.93.",
    "Failed to open /dev/vfio/20: [Errno 16] Device or resource busy: '/dev/vfio/20'",
    "OSError: [Errno 98] Address already in use",
    "ConnectionAbortedError: [Errno 103] Software caused connection abort",
    "Archive:  /tmp/a.zip\nfile #1:  bad zipfile offset (lseek):  0",
    "Expected 4 worker addresses, got 1.",
    "NotFoundError: No CUDA device found.",
    "Failed to get global topology",
    "keras is version 2.15, but this version of keras-hub requires version >= 3",
    "KeyError: 'COLAB_GPU'",
    "ValueError: Please provide a name.",
    "No OpKernel was registered to support Op 'CudnnRNN' used by {{node CudnnRNN}}",
    "Quota 'GPUS_ALL_REGIONS' exceeded. Limit: 0.0 globally.",
    "The zone does not have enough capacity for e2-standard-2",
    "ValueError: the batch size 30 should be divisible by 8",
    "ValueError: embed_dim must be divisible by num_heads",
    "ValueError: Shape does not match the number of classes",
    "RuntimeError: Expected all tensors to be on the same device",
    "RuntimeError: init_process_group must be called before any collective",
    "RuntimeError: wrapped C/C++ object has been deleted",
    "ValueError: The truth value of an array with more than one element is ambiguous.",
    "NotImplementedError: Cannot convert a symbolic tf.Tensor to a numpy array.",
    "IndexError: boolean index did not match indexed array along axis 0",
    "grpc.RpcError: StatusCode.UNAVAILABLE failed to connect to all addresses",
    "MessageError: TypeError: Failed to fetch",
    "gcsfuse: mount failed",
    "Error: Mountpoint should be an existing directory",
    "OSError: [Errno 122] Disk quota exceeded",
    "TimeoutError: the drive timed out",
    "OSError: [Errno 95] Operation not supported: '/mnt/nas/a' -> '/mnt/nas/b'",
    "OSError: [Errno 5] Input/output error: '/mnt/usbdrive/a'",
    "OSError: [Errno 107] Transport endpoint is not connected",
    "FileNotFoundError: [Errno 2] No such file or directory: '/content/data/models'",
    "Mounted at /content/drive/\nFileNotFoundError: [Errno 2] No such file or directory: 'a.csv'",
    "OSError: [Errno 30] Read-only file system: '/media'",
    "OSError: [Errno 28] inotify watch limit reached",
    "HTTPError: 403 Client Error: Forbidden for url: https://example.com/storage/a.zip",
    "HTTPError: 401 Client Error: Unauthorized for url: https://example.com/model",
    "403 someone@example.com does not have bigquery.jobs.create permission",
    "HttpError 403 https://tpu.googleapis.com/v2: Request had insufficient authentication scopes.",
    "The object is under retention and can't be deleted or modified.",
    "Read the requester pays guide, and check that the billing account is not closed",
    "HTTPError: 429 Too Many Requests: exceeded the rate limit",
    "NoSuchBucket: An error occurred: The specified bucket does not exist: s3://lab-data",
    "LDAPError: No such object: cn=admin",
    "ImportError: Install s3fs to access S3",
    "ModuleNotFoundError: No module named 'tensorflow'",
]


@pytest.fixture(autouse=True)
def set_platform(monkeypatch):
    """Simulates a generic machine without a TPU, and returns a function that changes both."""

    def patch_environment(platform, has_tpu=False):
        monkeypatch.setattr(environment, "detect_platform", lambda: platform)
        monkeypatch.setattr(environment, "has_tpu_chips", lambda: has_tpu)

    patch_environment("other")
    return patch_environment


@pytest.mark.parametrize("source", REPORTED_ERRORS)
def test_explain_matches_reported_errors(source):
    message, expected_fragment = REPORTED_ERRORS[source]
    explanation = tpukit.explain(message)
    assert expected_fragment in str(explanation)
    assert explanation.cause.endswith(".")
    assert not any(
        word in explanation.fix for word in ("allUsers", "allAuthenticatedUsers", "public")
    )
    assert ("cloud-tpu" in explanation.fix) == ("cloud-tpu" in message)
    # An error may be pasted together with the explanation that was attached as a note.
    assert tpukit.explain(f"{message}\n{explanation}") == explanation


def test_every_unconditional_known_error_has_an_example():
    from tpukit.diagnostics.known_errors import KNOWN_ERRORS

    messages = [*FIX_FRAGMENT_BY_ERROR, *(message for message, _ in REPORTED_ERRORS.values())]
    causes = {tpukit.explain(message).cause for message in messages}
    assert [
        entry.cause for entry in KNOWN_ERRORS if entry.cause not in causes and not entry.condition
    ] == []


@pytest.mark.parametrize("message", SIMILAR_UNRELATED_ERRORS)
def test_similar_unrelated_error_returns_none(message):
    assert tpukit.explain(message) is None


def test_missing_tensorflow_is_explained_only_on_colab_tpu(set_platform):
    error = ModuleNotFoundError("No module named 'tensorflow'")
    set_platform("colab")
    assert tpukit.explain(error) is None
    set_platform("colab", has_tpu=True)
    assert USE_JAX_SNIPPET in tpukit.explain(error).fix
    assert tpukit.explain("No module named 'tensorflow_hub'") is None


@pytest.mark.parametrize(
    ("error_args", "expected_fragment"),
    [
        pytest.param(
            (107, "Transport endpoint is not connected"), "force_remount", id="colabtools#5641"
        ),
        pytest.param((5, "Input/output error"), "extract=True", id="colabtools#1459"),
    ],
)
def test_read_error_without_path_is_attributed_to_drive_on_colab(
    set_platform, error_args, expected_fragment
):
    assert tpukit.explain(OSError(*error_args)) is None
    set_platform("colab")
    assert expected_fragment in tpukit.explain(OSError(*error_args)).fix
    assert tpukit.explain(OSError(*error_args, "/mnt/usb")) is None


@pytest.mark.parametrize("platform", ["colab", "kaggle", "other"])
def test_sign_in_hint_matches_platform(set_platform, platform):
    set_platform(platform)
    assert gcs_errors.get_sign_in_hint() in tpukit.explain(REPORTED_ERRORS["gpt-neo#160"][0]).fix


@pytest.mark.parametrize("account", [TPU_ACCOUNT, "someone@example.com", "$(id)`id`@example.com"])
def test_suggested_command_has_no_shell_metacharacters(account):
    message = f"403 {account} does not have storage.objects.get access to gs://a-b;$(id){{0}}`id`"
    command = tpukit.explain(message).fix.splitlines()[-1]
    assert "gs://a-b " in command
    assert not set(command) & set(";$`(){}")


def test_grant_uses_placeholder_when_bucket_is_ambiguous():
    message = (
        f"Read gs://other\n403 {TPU_ACCOUNT} does not have storage.objects.get on gs://lab-data"
    )
    assert "gs://BUCKET " in tpukit.explain(message).fix


@pytest.mark.parametrize(
    "frame",
    [
        '  File "{path}", line 3, in run\n    {code}\n    ^^^^',
        '  |   File "{path}", line 3, in run\n  |     {code}',
        "{path} in run(a, b)\n      2 {code}\n----> 3 {code}",
        "[{path}](https://localhost:8080/#) in run(a)\n   1002 {code}\n-> 1003 {code}",
        "File {path}:3, in Trainer.run(self)\n\x1b[0;32m----> 3\x1b[0m {code}",
    ],
    ids=["python", "group", "ipython 7", "colab", "ipython 8"],
)
@pytest.mark.parametrize(
    ("path", "code", "final_line"),
    [
        ("/lib/tpukit/checkpoint/save.py", "self.checkpoints.save(step)", "MemoryError"),
        ("/content/drive/My Drive/a.py", "run()", "OSError: [Errno 5] Input/output error: '/mnt'"),
        ("/lib/jax/array.py", 'raise RuntimeError("Array has been deleted.")', "KeyError: 1"),
    ],
)
def test_traceback_paths_and_source_lines_are_ignored(frame, path, code, final_line):
    frame = frame.format(path=path, code=code)
    assert tpukit.explain(f"{frame}\n{final_line}") is None
    assert "Trash" in tpukit.explain(f"{frame}\nA Google Drive quota has been exceeded").fix


@pytest.mark.parametrize(
    "prefix",
    [
        "2027-01-02 14:43:{:02} PST",
        "2027-01-02T14:43:{:02}.123456789Z ",
        "[2027-01-02 14:43:{:02},123] ERROR ",
        "Jan  2 14:43:{:02} host python[12]: ",
        "E0102 14:43:{:02}.123456 140 train.py:12] ",
        "12.5s\t{}\t",
        "[rank0]: ",
        "(TrainWorker pid={}) ",
        "trainer-1  | ",
    ],
)
def test_log_prefix_does_not_change_explanation(prefix):
    def add_prefix(message):
        return "\n".join(prefix.format(i) + line for i, line in enumerate(message.splitlines()))

    frame = '  File "/content/drive/MyDrive/a.py", line 3, in {}\n    log("Array has been deleted")'
    messages = [*FIX_FRAGMENT_BY_ERROR, *(message for message, _ in REPORTED_ERRORS.values())]
    messages += [*SIMILAR_UNRELATED_ERRORS, f"{frame.format('save')}\nMemoryError"]
    for message in messages:
        expected = tpukit.explain(message)
        assert tpukit.explain(add_prefix(message)) == expected, message
        log = f"Starting\n{add_prefix(f'{frame.format("run")}\n{message}')}"
        assert tpukit.explain(log) == expected, message


def test_repeated_message_is_not_mistaken_for_log_prefix():
    for line in "Array has been deleted", 'Array has been deleted File "a.py", line 3':
        assert tpukit.explain(f"{line}\n{line}") == tpukit.explain("Array has been deleted")


@pytest.mark.parametrize(
    ("arguments", "exit_code"),
    [("-m tpukit explain", 1), ("-u -m tpukit explain --json", 1), ("-m tpukit --help", 0)],
)
def test_command_prints_no_error_when_output_pipe_is_closed(arguments, exit_code):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with open(write_descriptor, "wb") as pipe:
        result = subprocess.run(
            [sys.executable, *arguments.split()],
            input=b"",
            stdout=pipe,
            stderr=subprocess.PIPE,
            cwd=Path(__file__).parents[2],
        )
    assert (result.returncode, result.stderr) == (exit_code, b"")


def test_memory_error_is_attributed_to_saving_only_with_save_frame():
    message = '  File "/lib/{}/a.py", line 3, in save\n    copy()\nMemoryError'
    assert "Checkpointer" in tpukit.explain(message.format("keras")).fix
    assert tpukit.explain(message.format("tpukit")) is None
    with pytest.raises(MemoryError) as exception_info:
        raise MemoryError  # model.save("checkpoint")
    assert tpukit.explain(exception_info.value) is None


def test_explain_never_raises():
    class UnprintableError(Exception):
        def __str__(self):
            raise ValueError

    cyclic_error = ValueError()
    cyclic_error.__cause__ = cyclic_error
    for error in (
        UnprintableError(),
        UnprintableError,
        cyclic_error,
        None,
        3,
        b"\xff",
        "\ud800{0}\0",
    ):
        assert tpukit.explain(error) is None


@pytest.mark.parametrize(
    "repeated_string",
    ["a", " ", "1", "-", "\x1b[1", "/a in ", 'File "', "a@", "gs://", "worker job ", "drive/"],
)
def test_matching_megabytes_of_text_takes_linear_time(repeated_string):
    filler = repeated_string * (1_000_000 // len(repeated_string))
    start_time = time.process_time()
    explanation = tpukit.explain(f"{filler}\n{filler}\n{REPORTED_ERRORS['lasertagger#7'][0]}")
    assert "someone@example.com" in explanation.fix
    assert time.process_time() - start_time < 10  # a quadratic pattern would take hours


def test_explain_imports_no_framework_or_google_client():
    code = (
        "import sys, tpukit; tpukit.explain('Array has been deleted'); tpukit.explain('?')\n"
        "heavy_modules = 'jax', 'keras', 'tensorflow', 'numpy', 'google.auth', 'google.api_core'\n"
        "sys.exit(any(name in sys.modules for name in heavy_modules))"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])
