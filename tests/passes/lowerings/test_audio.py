import numpy as np
import pytest
import tensorflow as tf

import trtprep

from tests.support import assert_close, spec


def spectrogram(samples, window=200, stride=80, squared=True):
    return tf.raw_ops.AudioSpectrogram(input=samples, window_size=window, stride=stride, magnitude_squared=squared)


def mfcc(samples, rate=16000, **settings):
    return tf.raw_ops.Mfcc(spectrogram=spectrogram(samples), sample_rate=rate, **settings)


@pytest.mark.parametrize(("window", "stride", "squared"), [(200, 80, True), (256, 300, False), (1100, 160, True)])
def test_spectrogram_of_any_length(bench, window, stride, squared):
    def features(samples):
        return spectrogram(samples, window, stride, squared)

    result = bench.built(features, options={"input": f"samples={window}..2000..4000x2"}, samples=spec(None, 2))
    result.assert_matches(batch_sizes=(window, 3333))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"rate": 8000, "upper_frequency_limit": 4000, "lower_frequency_limit": 0},
        {"rate": 44100, "filterbank_channel_count": 64, "dct_coefficient_count": 64},  # some bands hold no frequency
    ],
)
def test_mfcc_of_noise_and_of_silence(bench, settings):
    result = bench.built(lambda samples: mfcc(samples, **settings), samples=spec(1000, 1))
    noise = np.random.default_rng(0).uniform(-1, 1, (1000, 1)).astype("float32")
    for samples in (noise, noise / 1000, noise * 0):
        assert_close(result.run({"samples": samples}), [mfcc(samples, **settings)])


def test_sample_rate_must_be_constant(bench):
    with pytest.raises(trtprep.ConversionError, match=r"sample rate must be constant.*--set"):
        bench.exported(mfcc, options={"validate": False}, samples=spec(1000, 1), rate=spec(dtype="int32"))
