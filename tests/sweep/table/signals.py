import numpy as np
import tensorflow as tf

from tests.sweep.rows import BOTH, Each, N, Open, W, between, ints, row, weights, x

Z = x(N, 4, 6, 2)
NONZERO = between(0.2, 2, N, 4, 6, 2)
AUDIO = Each(x(N, 200), x(N, Open(200, 131)))
WIDTHS = Each("float32", "float64")


def on_pairs(op, *arguments, **attrs):
    """Apply a complex op. Each fed tensor, and each complex result, has its two parts along the last axis."""

    def as_complex(argument):
        if tf.is_tensor(argument) and argument.dtype.is_floating:
            return tf.complex(argument[..., 0], argument[..., 1])
        return argument

    return as_pairs(op, *map(as_complex, arguments), **attrs)


def as_pairs(op, *arguments, **attrs):
    """Apply the op, and stack the real and imaginary parts of each complex result along a new last axis."""
    results = tf.nest.flatten(op(*arguments, **attrs))
    return [tf.stack([tf.math.real(z), tf.math.imag(z)], -1) if z.dtype.is_complex else z for z in results]


def composed(function):
    """Return a `via` that calls `function(op, *values)` on complex values, as `on_pairs` does."""
    return lambda op, *arguments: on_pairs(lambda *values: function(op, *values), *arguments)


def round_trip(op, audio, length, step):
    spectrum = tf.signal.stft(audio, length, step)
    masked = tf.cast(tf.abs(spectrum) ** 0.5, tf.complex64) * tf.exp(
        1j * tf.cast(tf.math.angle(spectrum), tf.complex64)
    )
    return op(masked, length, step, window_fn=tf.signal.inverse_stft_window_fn(step))


def log_mel(op, audio):
    power = tf.abs(tf.signal.stft(audio, 64, 16)) ** 2
    return op(tf.math.log(power @ tf.signal.linear_to_mel_weight_matrix(8, 33) + 1e-3))


ROWS = [
    *row("Complex", x(N, 3), Each(x(N, 3), x(3), 2.0), via=lambda op, a, b: as_pairs(lambda: op(a, b)[:, 1:])),
    *row(
        "math.real math.imag math.abs math.angle Conj Neg Square Exp Sqrt ZerosLike OnesLike Sign",
        Z,
        via=on_pairs,
        dtypes=WIDTHS,
    ),
    *row("Log Log1p Reciprocal Rsqrt Sin Cos Sinh Cosh Tanh Sigmoid Expm1", NONZERO, via=on_pairs),
    *row("AddV2 Sub Mul DivNoNan Equal NotEqual SquaredDifference", Z, x(6, 2), via=on_pairs),
    *row("RealDiv Pow", NONZERO, between(-2, -0.2, 6, 2), via=on_pairs),
    *row("Pow", Z, Each(2, 0.5), via=on_pairs),
    *row("Mul", Z, np.exp(1j * np.arange(6)).astype("complex64"), via=on_pairs),
    *row("Cast", Z, DstT=Each("float32", "complex128"), via=on_pairs),
    *row("Cast", x(N, 3), DstT="complex64", via=as_pairs, dtypes=Each("float32", "int32")),
    *row("Sum Mean Cumsum ExpandDims", Z, 1, via=on_pairs),
    *row("Transpose ConjugateTranspose", Z, [2, 0, 1], via=on_pairs),
    *row("BatchMatMulV2", x(N, 4, 4, 2), x(4, 4, 2), adj_x=BOTH, adj_y=BOTH, via=on_pairs),
    *row("MatMul", x(N, 4, 2), x(3, 4, 2), transpose_b=True, via=on_pairs),
    *row("linalg.einsum", "abc,adc->abd", Z, Z, via=on_pairs),
    *row("tf.pad", Z, [[0, 0], [1, 0], [0, 2]], constant_values=Each(0, 1j), via=on_pairs),
    *row("tf.gather", Z, ints(0, 4, 3), axis=1, via=on_pairs),
    *row("ConcatV2", Z, via=composed(lambda op, z: op(tf.unstack(z[:, ::-1], axis=1), 1))),
    *row("SelectV2", Z, via=composed(lambda op, z: op(tf.abs(z) > 1, z, tf.zeros(tf.shape(z), z.dtype)))),
    *row("MatrixInverse Acos", x(3, 3, 2), via=on_pairs, refused=True),
    *row("FFT IFFT", Each(x(N, 1, 2), Z, x(N, 17, 2), x(N, W, 2), x(2048, 2), x(N, 3000, 2)), via=on_pairs),
    *row("FFT IFFT", Z, via=on_pairs, dtypes="float64"),
    *row("FFT", x(8191, 2), via=on_pairs, refused=True),
    *row("FFT2D IFFT2D FFT3D IFFT3D signal.fftshift signal.ifftshift", Each(Z, x(2, 5, W, 2)), via=on_pairs),
    *row("signal.rfft", x(N, 12), Each(None, [7], [16]), via=as_pairs, dtypes=WIDTHS),
    *row("signal.rfft", Each(x(N, W), x(N, 4096), x(16_000)), via=as_pairs),
    *row("signal.rfft", x(N, 12), refused=True),
    *row("signal.irfft", x(N, 7, 2), Each(None, [13], [8], [20]), via=on_pairs),
    *row("signal.irfft", Each(x(N, W, 2), x(N, 2049, 2)), via=on_pairs),
    *row("signal.rfft2d", x(N, 5, 6), Each(None, [4, 9]), via=as_pairs),
    *row("signal.irfft2d", Z, Each(None, [3, 11]), via=on_pairs),
    *row("signal.rfft3d", x(N, 3, 5, 6), via=as_pairs),
    *row("signal.irfft3d", x(N, 3, 4, 5, 2), via=on_pairs),
    *row("signal.frame", AUDIO, 32, Each(8, 13), pad_end=BOTH),
    *row("signal.overlap_and_add", Each(x(N, 5, 12), x(N, W, 12)), Each(4, 5, 12)),
    *row("signal.stft", AUDIO, Each(32, 50), 12, pad_end=BOTH, via=as_pairs),
    *row("signal.inverse_stft", AUDIO, Each(32, 50), 12, via=round_trip, atol=1e-4),
    *row("signal.mfccs_from_log_mel_spectrograms", AUDIO, via=log_mel, atol=1e-4),
    *row("signal.dct signal.idct", x(N, 9), type=Each(2, 3, 4), norm=Each(None, "ortho")),
    *row("signal.dct", x(N, 9), type=1),
    *row("signal.mdct", x(N, 64), 16),
    *row("signal.inverse_mdct", x(N, 5, 8)),
    *row(
        "signal.hann_window signal.hamming_window signal.kaiser_window signal.vorbis_window",
        Each(x(N, 8), x(N, W)),
        via=lambda op, audio: audio * op(tf.shape(audio)[1]),
    ),
    *row(
        "tf.map_fn",
        x(N, 40),
        via=lambda op, v: (
            tf.abs(op(lambda a: tf.signal.stft(a, 16, 8), v, fn_output_signature="complex64")) @ weights(9, 2)
        ),
    ),
    *row("AudioSpectrogram", Each(x(400, 1), x(Open(400, 230), 2)), window_size=100, stride=50, magnitude_squared=BOTH),
    *row("Mfcc", between(0, 1, 1, 3, 65), Each(16_000, 8_000)),
]
