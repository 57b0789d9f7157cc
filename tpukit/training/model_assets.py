"""Saves and restores model assets, which are in neither the config nor the weights.

A layer is identified by its index among layers of the same type, because layers of other types may
not exist until the model is first called.
"""

import base64
import tempfile
import zlib
from pathlib import Path
from typing import Any

from tpukit.checkpoint.format.manifest import MAX_MANIFEST_BYTES
from tpukit.compat import layer_members, models


def serialize_assets(model: Any) -> dict[str, Any]:
    """Returns the vocabularies, LoRA settings and tokenizer files of `model` as JSON values."""
    return {
        "vocabularies": list(map(_serialize_vocabulary, find_adaptable_layers(model))),
        "lora": list_lora_configs(model),
        "tokenizers": list(map(_serialize_tokenizer_files, _find_tokenizers(model))),
    }


def list_lora_configs(model: Any) -> list[Any]:
    """Returns the rank and alpha, or None, of each layer of `model` that supports LoRA."""
    return [
        [layer.lora_rank, getattr(layer, "lora_alpha", None)] if layer.lora_enabled else None
        for layer in _find_lora_layers(model)
    ]


def restore_assets(model: Any, assets: dict[str, Any]) -> None:
    """Applies `assets` from `serialize_assets` to a `model` that was just built from its config."""
    restore_vocabularies(model, assets)
    for layer, lora_config in zip(_find_lora_layers(model), assets.get("lora", ()), strict=False):
        models.resolve_dtype_policy_map(layer)
        if lora_config and not layer.lora_enabled:
            layer.enable_lora(
                lora_config[0], **({"lora_alpha": lora_config[1]} if lora_config[1] else {})
            )
        if lora_config and lora_config[1]:  # Keras 3.13 loses it when it builds a quantized layer.
            layer.lora_alpha = lora_config[1]
    for layer, files in zip(_find_tokenizers(model), assets.get("tokenizers", ()), strict=False):
        with tempfile.TemporaryDirectory() as directory:
            for filename, encoded_content in files.items():
                content = zlib.decompressobj().decompress(
                    base64.b64decode(encoded_content), MAX_MANIFEST_BYTES
                )
                Path(directory, Path(filename).name).write_bytes(content)
            layer.load_assets(directory)


def find_adaptable_layers(model: Any) -> list[Any]:
    """Returns the layers of `model` for which `adapt` computes a vocabulary or bin boundaries."""
    return [
        layer
        for layer in layer_members.flatten_layers(model)
        if models.is_framework_instance(layer, "Discretization", "IndexLookup")
    ]


def is_adapted(layer: Any) -> bool:
    """Returns whether the adaptable `layer` has a vocabulary or bin boundaries."""
    if models.is_framework_instance(layer, "Discretization"):
        return bool(layer.bin_boundaries)
    return len(layer.get_vocabulary(include_special_tokens=False)) > 0


def restore_vocabularies(model: Any, assets: dict[str, Any]) -> None:
    """Sets the vocabularies and bin boundaries in `assets` on the adaptable layers of `model`."""
    for layer, saved_vocabulary in zip(
        find_adaptable_layers(model), filter(None, assets["vocabularies"]), strict=False
    ):
        if is_adapted(layer) and _serialize_vocabulary(layer) == saved_vocabulary:
            continue
        if "bin_boundaries" in saved_vocabulary:
            layer.bin_boundaries = saved_vocabulary["bin_boundaries"]
        else:
            layer.set_vocabulary(**saved_vocabulary)
        # The traced functions hold the previous vocabulary.
        model.train_function = model.test_function = model.predict_function = None


def _serialize_vocabulary(layer: Any) -> Any:
    """Returns the bin boundaries of `layer`, or its vocabulary and IDF weights."""
    if models.is_framework_instance(layer, "Discretization"):
        return {"bin_boundaries": list(map(float, layer.bin_boundaries))}
    tokens = [token.item() if hasattr(token, "item") else token for token in layer.get_vocabulary()]
    idf_weights = (
        layer.idf_weights_const.numpy().tolist() if layer.output_mode == "tf_idf" else None
    )
    return {"vocabulary": tokens, "idf_weights": idf_weights and idf_weights[: len(tokens)]}


def _find_lora_layers(model: Any) -> list[Any]:
    """Returns the layers of `model` that support LoRA."""
    return [
        layer for layer in layer_members.flatten_layers(model) if hasattr(layer, "lora_enabled")
    ]


def _find_tokenizers(model: Any) -> list[Any]:
    """Returns the tokenizers of `model` whose `load_assets` is defined by KerasHub.

    Any other `load_assets` implementation might unpickle the stored files.
    """
    return [
        layer
        for layer in layer_members.flatten_layers(model)
        if models.is_framework_instance(layer, "Tokenizer")
        and layer.load_assets.__module__.startswith("keras_hub.")
    ]


def _serialize_tokenizer_files(tokenizer: Any) -> dict[str, str]:
    """Returns the asset files of `tokenizer` by filename, compressed and base64-encoded."""
    with tempfile.TemporaryDirectory() as directory:
        tokenizer.save_assets(directory)
        return {
            file.name: base64.b64encode(zlib.compress(file.read_bytes(), 1)).decode()
            for file in Path(directory).iterdir()
        }
