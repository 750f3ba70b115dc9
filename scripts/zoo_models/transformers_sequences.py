"""Export a language or speech model of transformers: all of `generate`, or one step with a key/value cache.

The settings give a model's name on the Hugging Face Hub for trained weights, or else a small config.
"""

from __future__ import annotations

import contextlib
from typing import Any
from unittest import mock

import numpy as np
import safetensors.tensorflow
import tensorflow as tf
import transformers
from shared import arguments, save_answers_of_signature


class Arrays(dict):
    """A safetensors file's arrays, with the methods of the opened file."""

    get_tensor = dict.__getitem__

    def metadata(self) -> dict[str, str]:
        return {"format": "pt"}


def opened_as_dict(path: str, framework: str) -> contextlib.nullcontext[Arrays]:
    return contextlib.nullcontext(Arrays(safetensors.tensorflow.load_file(path)))


settings, folder = arguments()
tf.keras.utils.set_random_seed(0)
random = np.random.default_rng(0)
model_class = getattr(transformers, settings["class"])
if "pretrained" in settings:
    # from_pretrained of this version iterates over the opened file, which only a dict of its arrays allows.
    with mock.patch("transformers.modeling_tf_utils.safe_open", opened_as_dict):
        model = model_class.from_pretrained(settings["pretrained"])
else:
    model = model_class(model_class.config_class(**settings["config"]))
    model(model.dummy_inputs)
config = model.config


def tokens(*shape: int) -> np.ndarray:
    return random.integers(3, config.vocab_size, shape, "int32")


def generate(**inputs: tf.Tensor) -> dict[str, tf.Tensor]:
    return {"sequences": model.generate(**inputs, **settings["generate"])}


def step(input_ids: tf.Tensor, attention_mask: tf.Tensor, **cache: tf.Tensor) -> dict[str, tf.Tensor]:
    past = [cache[f"past_{layer}"] for layer in range(config.n_layer)]
    result = model(input_ids, attention_mask=attention_mask, past_key_values=past, use_cache=True)
    return {"logits": result.logits} | {f"present_{layer}": each for layer, each in enumerate(result.past_key_values)}


def save(function: Any, feeds: dict[str, np.ndarray], shapes: dict[str, Any]) -> None:
    specs = {name: tf.TensorSpec(shapes[name], array.dtype, name) for name, array in feeds.items()}
    module = tf.Module()
    module.weights = list(model.weights)  # without the Keras model, whose own functions take minutes to trace
    tf.saved_model.save(module, str(folder / "model"), tf.function(function).get_concrete_function(**specs))
    save_answers_of_signature(folder, feeds)


if "generate" not in settings:
    heads, width = config.n_head, config.n_embd // config.n_head
    feeds = {"input_ids": tokens(2, 1), "attention_mask": np.ones((2, 6), "int32")}
    shapes: dict[str, Any] = dict.fromkeys(feeds, (None, None))
    for layer in range(config.n_layer):
        feeds[f"past_{layer}"] = random.standard_normal((2, 2, heads, 5, width), "float32")
        shapes[f"past_{layer}"] = (2, None, heads, None, width)
    save(step, feeds, shapes)
elif model.main_input_name == "input_features":
    shape = (config.num_mel_bins, 2 * config.max_source_positions)
    features = random.standard_normal((1, *shape), "float32") / 2
    save(generate, {"input_features": features}, {"input_features": (settings["batch"], *shape)})
else:
    feeds = {"input_ids": tokens(2, 6), "attention_mask": np.ones((2, 6), "int32")}
    save(generate, feeds, dict.fromkeys(feeds, (settings["batch"], settings["length"])))
