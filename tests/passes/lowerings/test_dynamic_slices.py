import numpy as np
import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from tests.support import assert_close, batch_of, data_for, spec


@pytest.mark.parametrize("length", [1, 3])
def test_slices_stay_inside_the_tensor_as_in_xla(bench, length):
    def function(x, at):
        start = tf.stack([0, at, 1])
        part = xla.dynamic_slice(x, start * [0, -1, 1] + [0, 4, 0], tf.stack([tf.shape(x)[0], length, 2]))
        return xla.dynamic_update_slice(x, tf.ensure_shape(-part, [None, length, 2]), start)

    result = bench.built(function, x=batch_of(6, 4), at=spec(dtype="int32"))
    for at in (-2, 0, 2, 5, 9):
        feeds = {"x": data_for(batch_of(6, 4), 3), "at": np.array(at, "int32")}
        assert_close(result.run(feeds), [tf.function(function, jit_compile=True)(**feeds)])
