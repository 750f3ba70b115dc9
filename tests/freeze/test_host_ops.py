"""What can't run in an engine is named, and the flags that the message prints must work."""

import shlex

import numpy as np
import pytest
import tensorflow as tf

from tests.support import batch_of, small_cnn, spec, weights


def decode_images(encoded):
    def decode(jpeg):
        return tf.image.resize(tf.io.decode_image(jpeg, 3, expand_animations=False), [6, 6])

    return small_cnn(tf.map_fn(decode, encoded, fn_output_signature=tf.float32))


def decode_one_image(encoded):
    return small_cnn(tf.image.resize(tf.io.decode_png(encoded, 3), [6, 6])[None])


def parse_examples(encoded):
    features = tf.io.parse_example(encoded, {name: tf.io.FixedLenFeature([3], tf.float32) for name in "ab"})
    return tf.concat([features["a"], features["b"]], 1) @ weights(6, 2)


def decode_audio(encoded):
    audio, rate = tf.audio.decode_wav(encoded, desired_channels=1, desired_samples=1600)
    spectrogram = tf.raw_ops.AudioSpectrogram(input=audio, window_size=400, stride=200)
    return tf.reshape(tf.raw_ops.Mfcc(spectrogram=spectrogram, sample_rate=rate), [1, -1]) @ weights(91, 2)


def table(keys, values, default):
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), default)


WORDS = table(["a", "b"], np.array([1, 2]), 0)
LABELS = table(np.arange(5), list("abcde"), "?")


def embed_words(words):
    return tf.reduce_mean(tf.gather(weights(3, 4), WORDS.lookup(words)), 1) @ weights(4, 2)


def with_labels(x):
    scores = tf.nn.softmax(small_cnn(x))
    return {"scores": scores, "labels": LABELS.lookup(tf.argmax(scores, 1))}


def call_python(x):
    return small_cnn(tf.ensure_shape(tf.numpy_function(np.sqrt, [x * x], tf.float32), x.shape))


def growing_tail(x):
    def step(y):
        return [tf.concat([y, tf.sin(y)], 1)]

    return tf.while_loop(lambda y: tf.reduce_sum(y * y) < 50, step, [small_cnn(x)], [tf.TensorShape([None, None])])[0]


IMAGES, TEXTS = batch_of(6, 6, 3), batch_of(dtype="string")
# What the message must name: the model, its input, and the flag that the advice must start with.
MODELS = {
    "DecodeImage": (decode_images, TEXTS, "--input"),
    "DecodePng": (decode_one_image, spec(dtype="string"), "--input"),
    "ParseExampleV2": (parse_examples, TEXTS, "--input"),
    "DecodeWav": (decode_audio, spec(dtype="string"), "--input"),
    "LookupTableFindV2 (node": (embed_words, batch_of(5, dtype="string"), "--input"),
    "output 'labels' holds strings": (with_labels, IMAGES, "--output scores"),
    "LookupTableFindV2": (lambda x: with_labels(x)["labels"], IMAGES, "--output"),
    "EncodePng": (lambda x: tf.io.encode_png(tf.cast(tf.nn.relu(x @ weights(3, 3))[0], tf.uint8)), IMAGES, "--output"),
    "Dawsn": (lambda x: small_cnn(tf.math.special.dawsn(x)), IMAGES, "--input"),
    "While": (growing_tail, IMAGES, "--output"),
}


def assert_printed_flags_work(cli, path, out, named, flag):
    code, _, message = cli(path, "-o", out)
    assert code == 1
    assert named in message
    flags = message.rpartition("converting with:")[2].strip()
    assert flags.startswith(flag), message
    code, table_text, message = cli(path, "-o", out, *shlex.split(flags))
    assert code == 0, message
    assert "export    passed" in table_text
    assert (out / "model.engine").exists()


@pytest.mark.parametrize("named", MODELS)
def test_printed_cut_works(bench, cli, named):
    function, input_spec, flag = MODELS[named]
    path = bench.saved_model(lambda x: function(x), [WORDS, LABELS], x=input_spec)
    assert_printed_flags_work(cli, path, bench.folder / "out", named, flag)


@pytest.mark.parametrize(
    ("named", "function", "input_spec"), [("DecodeImage", decode_images, TEXTS), ("PyFunc", call_python, IMAGES)]
)
def test_printed_cut_works_on_a_tf1_graph(bench, cli, named, function, input_spec):
    assert_printed_flags_work(cli, bench.frozen(function, "v1", x=input_spec), bench.folder / "out", named, "--input")


def test_keyword_spotter_is_cut_at_its_samples(bench, cli):
    path = bench.frozen(decode_audio, x=spec(dtype="string"))
    _, _, message = cli(path, "-o", bench.folder / "out")
    assert message.strip().endswith("--input DecodeWav=1600x1 --set DecodeWav:1=16000")
    assert "The sample rate in --set is a guess" in message
