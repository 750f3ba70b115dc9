"""A small transformer with a key/value cache. One engine reads the prompt and then takes one token at a time.

The text is generated twice, by TensorFlow and by the converted model in ONNX Runtime, and must agree token for token.
The weights are random, so it is nonsense.
"""

from show import convert_and_show, workspace  # isort: skip

import numpy as np
import onnxruntime
import tensorflow as tf

LETTERS = " abcdefghijklmnopqrstuvwxyz"
LAYERS, HEADS, WIDTH, LONGEST = 2, 2, 32, 64
HEAD_WIDTH = WIDTH // HEADS
random = np.random.default_rng(0)


def matrix(rows, columns):
    return tf.constant(random.normal(0, 2 / rows**0.5, (rows, columns)), "float32")


letter_table, place_table, to_letters = matrix(len(LETTERS), WIDTH), matrix(LONGEST, WIDTH), matrix(WIDTH, len(LETTERS))
blocks = [[matrix(WIDTH, WIDTH) for _ in ("query", "key", "value", "mix")] for _ in range(LAYERS)]


def normalise(x):
    mean, variance = tf.nn.moments(x, [-1], keepdims=True)
    return (x - mean) * tf.math.rsqrt(variance + 1e-5)


def heads_of(x):
    """(batch, tokens, WIDTH) to (batch, HEADS, tokens, HEAD_WIDTH)."""
    return tf.transpose(tf.reshape(x, [tf.shape(x)[0], -1, HEADS, HEAD_WIDTH]), [0, 2, 1, 3])


@tf.function(
    input_signature=[
        tf.TensorSpec([None, None], "int32", "tokens"),
        tf.TensorSpec([None, None], "float32", "mask"),
        tf.TensorSpec([2 * LAYERS, None, HEADS, None, HEAD_WIDTH], "float32", "cache"),
    ]
)
def step(tokens, mask, cache):
    """Return the scores of the next letter, and the cache with the new tokens' keys and values at its end."""
    past = tf.shape(cache)[3]
    places = past + tf.range(tf.shape(tokens)[1])
    x = tf.gather(letter_table, tokens) + tf.gather(place_table, places)
    is_earlier = tf.range(past + tf.shape(tokens)[1]) <= places[:, None]
    bias = (1 - tf.cast(is_earlier, "float32") * mask[:, None, None, :]) * -1e9
    longer_cache = []
    for layer, (query, key, value, mix) in enumerate(blocks):
        x = normalise(x)
        keys = tf.concat([cache[2 * layer], heads_of(x @ key)], 2)
        values = tf.concat([cache[2 * layer + 1], heads_of(x @ value)], 2)
        scores = tf.matmul(heads_of(x @ query), keys, transpose_b=True) / HEAD_WIDTH**0.5
        attended = tf.transpose(tf.nn.softmax(scores + bias) @ values, [0, 2, 1, 3])
        x += tf.tanh(tf.reshape(attended, tf.shape(x)) @ mix)
        longer_cache += [keys, values]
    return {"scores": x[:, -1] @ to_letters, "longer_cache": tf.stack(longer_cache)}


def generate(run, prompt, length):
    """`run` takes the feeds by name and returns the outputs by name, as `trtprep.Engine` does too."""
    text = [LETTERS.index(letter) for letter in prompt]
    tokens, cache = text, np.zeros((2 * LAYERS, 1, HEADS, 0, HEAD_WIDTH), "float32")
    while len(text) < length:
        outputs = run(tokens=np.array([tokens], "int32"), mask=np.ones((1, len(text)), "float32"), cache=cache)
        tokens, cache = [int(np.argmax(outputs["scores"]))], np.asarray(outputs["longer_cache"])
        text = text + tokens
    return "".join(LETTERS[token] for token in text)


bundle = workspace("text_generation") / "bundle"
convert_and_show(
    step.get_concrete_function().graph.as_graph_def(),
    step,
    bundle,
    input=["tokens=[batch,new]", "mask=[batch,past+new]", f"cache=[{2 * LAYERS},batch,{HEADS},past,{HEAD_WIDTH}]"],
    batch="1..4",
    profile=["past=0,new=1..8..16", "past=1..24..47,new=1"],  # the prompt, and each step after it
)
session = onnxruntime.InferenceSession(bundle / "model.onnx")
names = [output.name for output in session.get_outputs()]
wanted = generate(step, "once upon", 48)
got = generate(lambda **feeds: dict(zip(names, session.run(names, feeds))), "once upon", 48)
print(f"TensorFlow: {wanted!r}\nconverted:  {got!r}")
if got != wanted:
    raise SystemExit("The texts differ.")
