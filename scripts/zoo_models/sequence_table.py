"""The zoo's decoders, speech and text models, and models with sparse features."""

from zoo_models.environments import SEQUENCES_TF1, SEQUENCES_TF2, TRANSFORMERS_SEQUENCES
from zoo_models.table import Entry

_SMALL_GPT2 = {"vocab_size": 200, "n_positions": 80, "n_embd": 32, "n_layer": 2, "n_head": 2, "eos_token_id": 2}
_GPT2 = {"class": "TFGPT2LMHeadModel", "config": _SMALL_GPT2 | {"initializer_range": 0.3}}
_SMALL_T5 = {"vocab_size": 100, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
_T5 = {"class": "TFT5ForConditionalGeneration", "config": _SMALL_T5 | {"decoder_start_token_id": 0}}
_DISTILGPT2 = {"class": "TFGPT2LMHeadModel", "pretrained": "distilbert/distilgpt2"}
_WHISPER = {"class": "TFWhisperForConditionalGeneration", "pretrained": "openai/whisper-tiny"}
_OPEN_PROMPT = "--input input_ids=-1x2..6..32 --input attention_mask=-1x2..6..32"


def _generate(batch: int | None, length: int | None, **options: object) -> dict[str, object]:
    return {"batch": batch, "length": length, "generate": {"max_new_tokens": 32} | options}


def _cache_flags(layers: int, heads: int, width: int) -> str:
    caches = " ".join(f"--input 'past_{layer}=[2,batch,{heads},past,{width}]'" for layer in range(layers))
    return (
        f"--input 'input_ids=[batch,new]' --input 'attention_mask=[batch,past+new]' {caches} --batch 1..2 "
        "--profile past=0,new=1..16..64 --profile past=1..128..256,new=1"
    )


SEQUENCE_ENTRIES = [
    Entry(
        "tf1_translator",
        "LSTM translator with Luong attention and `dynamic_decode`, bounded by its input's values",
        SEQUENCES_TF1,
        {"kind": "translator", "padded_to": 40},
        "--input words=-1x1..6..20 --max-steps 40 --pad-output result=40",
    ),
    Entry(
        "tf1_text_reader",
        "CRNN with greedy CTC decoding, any width",
        SEQUENCES_TF1,
        {"kind": "reader", "padded_to": 32},
        "--input image=-1x8x8..40..64x1 --pad-output result=32",
    ),
    Entry("tf1_keyword_spotter", "Keyword spotter on raw samples", SEQUENCES_TF1, {"kind": "spotter"}),
    Entry("addons_decoder", "GRU translator with Addons' `BasicDecoder`", SEQUENCES_TF2, {"kind": "decoder"}),
    Entry("length_regulator", "FastSpeech's length regulator in a map", SEQUENCES_TF2, {"kind": "regulator"}),
    Entry(
        "estimator",
        "Wide and deep classifier with feature columns",
        SEQUENCES_TF2,
        {"kind": "estimator"},
        "--signature predict --output probabilities",
    ),
    Entry(
        "gpt2_generate",
        "GPT-2's `generate` with a repetition penalty, any prompt length",
        TRANSFORMERS_SEQUENCES,
        _GPT2 | _generate(2, None, pad_token_id=2, repetition_penalty=1.3),
        _OPEN_PROMPT.replace("-1x", "2x"),
    ),
    Entry(
        "gpt2_beams",
        "GPT-2's `generate` with 3 beams",
        TRANSFORMERS_SEQUENCES,
        _GPT2 | _generate(2, 6, pad_token_id=2, num_beams=3),
    ),
    Entry(
        "t5_generate", "T5's `generate`, any size", TRANSFORMERS_SEQUENCES, _T5 | _generate(None, None), _OPEN_PROMPT
    ),
    Entry(
        "real_distilgpt2_step",
        "distilgpt2, trained: a prompt or a step, with a cache",
        TRANSFORMERS_SEQUENCES,
        _DISTILGPT2,
        _cache_flags(6, 12, 64),
        is_real_size=True,
    ),
    Entry(
        "real_distilgpt2_generate",
        "distilgpt2, trained: `generate` of 32 tokens, any batch",
        TRANSFORMERS_SEQUENCES,
        _DISTILGPT2 | _generate(None, 6, pad_token_id=50256),
        is_real_size=True,
    ),
    Entry(
        "real_whisper_tiny",
        "Whisper-tiny, trained: encoder and `generate` of 32 tokens",
        TRANSFORMERS_SEQUENCES,
        _WHISPER | _generate(1, None),
        is_real_size=True,
    ),
]
