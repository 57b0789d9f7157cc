"""Runs the Gemma recipes of `docs/recipes.md` on two CPU devices, with a tiny local preset."""

import io

import numpy as np
import pytest

from tests.support import process
from tests.support.recipes import get_weight_bytes, read_cells, run_recipe, run_with_plain_keras
from tests.support.training import SimulatedCrash, keras, requires_jax_backend

keras_hub = pytest.importorskip("keras_hub")
sentencepiece = pytest.importorskip("sentencepiece")
pytestmark = [pytest.mark.hub, requires_jax_backend]


def create_preset(directory):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["What is 0123456789 plus one? It is."]),
        model_writer=(proto := io.BytesIO()),
        model_type="char",
        **{f"{name}_id": index for index, name in enumerate(["pad", "bos", "eos", "unk"])},
        **{f"{name}_piece": f"<{name}>" for name in ("pad", "bos", "eos")},
        minloglevel=2,
    )
    keras_hub.models.GemmaTokenizer(proto.getvalue()).save_to_preset(directory)
    keras_hub.models.GemmaBackbone(32, 1, 2, 2, 8, 16, 4).save_to_preset(directory)


def check_gemma_recipes():
    create_preset("tiny")
    [training_cell], [export_cell] = read_cells("Shard Gemma"), read_cells("Save a LoRA adapter")
    training_cell = training_cell.replace("gemma_instruct_7b_en", "./tiny")
    expected = run_with_plain_keras(training_cell)
    with pytest.raises(SimulatedCrash):
        run_recipe(training_cell, 1)
    namespace, trained_epochs = run_recipe(training_cell)
    assert trained_epochs == [1, 2]
    assert get_weight_bytes(namespace) == get_weight_bytes(expected)
    embeddings = namespace["model"].backbone.token_embedding.embeddings.value
    assert not embeddings.is_fully_replicated

    run_recipe(training_cell.partition("texts = ")[0] + export_cell)
    adapted_model = namespace["load_gemma"]()
    adapted_model.backbone.load_lora_weights("gemma.lora.h5")
    assert get_weight_bytes({"model": adapted_model}) == get_weight_bytes(expected)
    keras.distribution.set_distribution(None)
    merged_model = keras_hub.models.GemmaCausalLM.from_preset("my_gemma")
    inputs = {"token_ids": np.arange(8)[None], "padding_mask": np.ones((1, 8), "int32")}
    base_model = keras_hub.models.GemmaCausalLM.from_preset("./tiny")
    merged_logits, expected_logits, base_logits = (
        np.asarray(model(inputs)) for model in (merged_model, expected["model"], base_model)
    )
    assert (
        abs(merged_logits - expected_logits).max() < abs(base_logits - expected_logits).max() / 10
    )


def test_sharded_gemma_resumes_and_saves_adapter_and_preset():
    process.call_in_subprocess(
        check_gemma_recipes, env={"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    )
