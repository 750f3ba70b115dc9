"""Freeze a translator, a text reader or a keyword spotter as TensorFlow 1 projects wrote them."""

from __future__ import annotations

import numpy as np
import tensorflow as tf
from shared import arguments, save_answers

settings, folder = arguments()
random = np.random.RandomState(0)
tf.set_random_seed(0)
tf.get_variable_scope().set_initializer(tf.random_normal_initializer(stddev=0.5))
WORDS, WIDTH, START, END = 12, 16, 1, 2


def translator() -> tuple[dict[str, np.ndarray], tf.Tensor]:
    """The greedy decoder of TensorFlow's NMT tutorial, which stops at twice the longest source."""
    seq2seq = tf.contrib.seq2seq
    words, lengths = tf.placeholder("int32", [None, None], "words"), tf.placeholder("int32", [None], "lengths")
    table, batch = tf.get_variable("table", [WORDS, WIDTH]), tf.shape(words)[0]
    memory, state = tf.nn.dynamic_rnn(tf.nn.rnn_cell.LSTMCell(WIDTH), tf.gather(table, words), lengths, dtype="float32")
    attention = seq2seq.LuongAttention(WIDTH, memory, lengths)
    cell = seq2seq.AttentionWrapper(tf.nn.rnn_cell.LSTMCell(WIDTH, name="decoder"), attention, WIDTH, True)
    helper = seq2seq.GreedyEmbeddingHelper(table, tf.fill([batch], START), END)
    start = cell.zero_state(batch, "float32").clone(cell_state=state)
    decoder = seq2seq.BasicDecoder(cell, helper, start, tf.layers.Dense(WORDS))
    result, _, _ = seq2seq.dynamic_decode(decoder, impute_finished=True, maximum_iterations=2 * tf.reduce_max(lengths))
    feeds = {"words": random.randint(3, WORDS, (2, 6), "int32"), "lengths": np.array([6, 4], "int32")}
    return feeds, result.sample_id


def text_reader() -> tuple[dict[str, np.ndarray], tf.Tensor]:
    image = tf.placeholder("float32", [None, 8, None, 1], "image")
    columns = tf.squeeze(tf.layers.conv2d(image, WIDTH, (8, 3), (8, 2), activation=tf.nn.relu), 1)
    cells = [tf.nn.rnn_cell.LSTMCell(WIDTH) for _ in range(2)]
    both_ways, _ = tf.nn.bidirectional_dynamic_rnn(*cells, columns, dtype="float32")
    logits = tf.layers.dense(tf.concat(both_ways, -1), WORDS)
    lengths = tf.fill(tf.shape(logits)[:1], tf.shape(logits)[1])
    (labels,), _ = tf.nn.ctc_greedy_decoder(tf.transpose(logits, [1, 0, 2]), lengths)
    return {"image": random.randn(2, 8, 40, 1).astype("float32")}, tf.sparse.to_dense(labels, -1)


def keyword_spotter() -> tuple[dict[str, np.ndarray], tf.Tensor]:
    """The front end of the speech_commands example, on one second at 16 kHz."""
    samples = tf.placeholder("float32", [16000, 1], "samples")
    spectrogram = tf.raw_ops.AudioSpectrogram(input=samples, window_size=480, stride=160, magnitude_squared=True)
    features = tf.raw_ops.Mfcc(spectrogram=spectrogram, sample_rate=16000, dct_coefficient_count=40)
    hidden = tf.layers.conv2d(features[..., None], WIDTH, (20, 8), activation=tf.nn.relu)
    scores = tf.layers.dense(tf.reduce_mean(hidden, [1, 2]) / 20, WORDS)
    return {"samples": random.uniform(-1, 1, (16000, 1)).astype("float32")}, tf.nn.softmax(scores)


feeds, result = {"translator": translator, "reader": text_reader, "spotter": keyword_spotter}[settings["kind"]]()
tf.identity(result, "result")
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    frozen = tf.graph_util.convert_variables_to_constants(session, session.graph_def, ["result"])
    answer = session.run("result:0", {f"{name}:0": array for name, array in feeds.items()})
(folder / "model").write_bytes(frozen.SerializeToString())
answers = {"result": answer}
if "padded_to" in settings:
    padded = np.pad(answer, [(0, 0), (0, settings["padded_to"] - answer.shape[1])], "constant")
    answers = {"result": padded, "result_count": np.int32(answer.shape[1])}
save_answers(folder, feeds, answers)
