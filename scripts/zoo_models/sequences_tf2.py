"""Export a decoder of TensorFlow Addons, a FastSpeech length regulator, or an estimator with feature columns."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf
import tensorflow_addons as tfa
from shared import arguments, save_answers, save_answers_of_signature

settings, folder = arguments()
random = np.random.default_rng(0)
tf.keras.utils.set_random_seed(0)
layers = tf.keras.layers
WORDS, WIDTH, START, END = 12, 16, 1, 2


def save(function: Callable[..., object], parts: list[object], feeds: dict[str, np.ndarray]) -> None:
    specs = [tf.TensorSpec([None, *array.shape[1:]], array.dtype, name) for name, array in feeds.items()]
    module = tf.Module()
    module.parts = parts
    tf.saved_model.save(module, str(folder / "model"), tf.function(function).get_concrete_function(*specs))
    save_answers_of_signature(folder, feeds)


def addons_decoder() -> None:
    table = tf.Variable(random.standard_normal((WORDS, WIDTH), "float32") * 2)
    encoder = layers.GRU(WIDTH, return_sequences=True, return_state=True)
    attention = tfa.seq2seq.BahdanauAttention(WIDTH)
    cell = tfa.seq2seq.AttentionWrapper(layers.GRUCell(WIDTH), attention, WIDTH)
    sampler = tfa.seq2seq.GreedyEmbeddingSampler()
    decoder = tfa.seq2seq.BasicDecoder(cell, sampler, layers.Dense(WORDS), maximum_iterations=20)

    def translate(words: tf.Tensor) -> dict[str, tf.Tensor]:
        memory, state = encoder(tf.gather(table, words))
        attention.setup_memory(memory)
        batch = tf.shape(words)[0]
        start = cell.get_initial_state(batch_size=batch, dtype="float32").clone(cell_state=state)
        result, _, lengths = decoder(table, start_tokens=tf.fill([batch], START), end_token=END, initial_state=start)
        tokens = tf.pad(result.sample_id, [[0, 0], [0, 20 - tf.shape(result.sample_id)[1]]])
        return {"tokens": tokens, "lengths": lengths}

    feeds = {"words": random.integers(3, WORDS, (2, 6), "int32")}
    translate(tf.constant(feeds["words"]))
    save(translate, [table, *encoder.weights, *decoder.weights], feeds)


def length_regulator() -> None:
    predictor, decoder = layers.Conv1D(1, 3, padding="same"), layers.Conv1D(5, 3, padding="same")

    def regulate(row: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        frames = tf.repeat(*row, axis=0)[:48]
        return tf.pad(frames, [[0, 48 - tf.shape(frames)[0]], [0, 0]])

    def speak(phonemes: tf.Tensor) -> dict[str, tf.Tensor]:
        durations = tf.cast(tf.round(tf.exp(predictor(phonemes)[..., 0])), "int32")
        frames = tf.map_fn(regulate, (phonemes, durations), fn_output_signature=tf.TensorSpec([48, WIDTH]))
        return {"mel": decoder(frames)}

    feeds = {"phonemes": random.standard_normal((2, 10, WIDTH), "float32")}
    speak(tf.constant(feeds["phonemes"]))
    save(speak, [*predictor.weights, *decoder.weights], feeds)


def estimator() -> None:
    columns = tf.feature_column
    history = columns.categorical_column_with_identity("history", 50)
    ages = columns.bucketized_column(columns.numeric_column("age"), [-1, 0, 1])
    deep = [columns.embedding_column(history, 4, "sqrtn"), columns.indicator_column(ages)]
    model = tf.estimator.DNNLinearCombinedClassifier(
        str(folder / "checkpoints"), [history, ages], dnn_feature_columns=deep, dnn_hidden_units=[8], n_classes=3
    )
    feeds = {"history": random.integers(-1, 50, (4, 5)), "age": random.standard_normal((4, 1), "float32")}
    model.train(lambda: ({name: tf.constant(array) for name, array in feeds.items()}, [0, 1, 2, 1]), steps=5)

    def receiver() -> tf.estimator.export.ServingInputReceiver:
        inputs = {name: tf.compat.v1.placeholder(each.dtype, [None, each.shape[1]]) for name, each in feeds.items()}
        return tf.estimator.export.ServingInputReceiver(inputs, inputs)

    Path(model.export_saved_model(str(folder / "exports"), receiver).decode()).rename(folder / "model")
    loaded = tf.saved_model.load(str(folder / "model"))
    answers = loaded.signatures["predict"](**{name: tf.constant(array) for name, array in feeds.items()})
    save_answers(folder, feeds, {"probabilities": answers["probabilities"]})


{"decoder": addons_decoder, "regulator": length_regulator, "estimator": estimator}[settings["kind"]]()
