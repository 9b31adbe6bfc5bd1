"""A model of transformers is loaded whole and gets all of its inputs, or the cause is named."""

import json
import string

import numpy as np
import pytest
import tokenizers
import torch
import transformers as tf
from scipy.io import wavfile

import numgap
from numgap.loading.choices import Hooks, Workload
from numgap.loading.workload import open_workload

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 99, "num_hidden_layers": 2, "initializer_range": 0.5}
VISION = SIZES | {"num_hidden_layers": 1, "image_size": 16, "patch_size": 8}
IMAGE = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
NEO = {"vocab_size": 99, "hidden_size": 16, "num_layers": 2, "num_heads": 2}
NEO |= {"attention_types": [[["global", "local"], 1]], "initializer_range": 0.5}
GROUPED = TEXT | {"num_key_value_heads": 2}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def tokenizer(letters=string.printable[:95]):
    vocabulary = {letter: number for number, letter in enumerate(["[PAD]", *letters])}
    plain = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="[PAD]"))
    return tf.PreTrainedTokenizerFast(tokenizer_object=plain, pad_token="[PAD]")


def saved(folder, *parts, **config):
    for part in parts:
        part.save_pretrained(folder)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return folder


def loaded(folder, samples=None, **choices):
    """The subject, and the calls of each of its samples."""
    with open_workload(folder, None, Workload(**choices), Hooks(samples), exports=True) as spec:
        return spec, [spec.data.calls(n) for n in range(len(spec.data or ()))]


def bert(kind=tf.BertModel, **options):
    return kind(tf.BertConfig(**TEXT), **options)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architectures": ["BertForSequenceClassification"]}, "no weights for classifier.bias"),
        ({"num_hidden_layers": 3}, r"no weights for encoder\.layer\.2"),
    ],
)
def test_missing_weights_are_not_made_up(tmp_path, config, message):
    with pytest.raises(numgap.InputError, match=message):
        loaded(saved(tmp_path, bert(), tokenizer(), **config))


def test_a_language_model_without_its_head_is_refused(tmp_path):
    model = tf.LlamaModel(tf.LlamaConfig(**GROUPED))
    with pytest.raises(numgap.InputError, match=r"no weights for lm_head\.weight"):
        loaded(saved(tmp_path, model, tokenizer(), architectures=["LlamaForCausalLM"]))


def test_the_head_of_an_unknown_class_is_not_dropped(tmp_path):
    model = bert(tf.BertForSequenceClassification)
    with pytest.raises(numgap.InputError, match=r"Scorer.* would leave out classifier\.bias"):
        loaded(saved(tmp_path, model, tokenizer(), architectures=["Scorer"]))


def test_an_encoder_that_was_saved_without_its_pooler_runs_without_it(tmp_path):
    spec, calls = loaded(saved(tmp_path, bert(add_pooling_layer=False), tokenizer()))
    assert list(spec.model(**calls[0][0].kwargs)) == ["last_hidden_state"]


def test_a_speech_model_hears_the_whole_sound_and_needs_no_weight_of_training(tmp_path):
    layers = {"conv_dim": [4], "conv_stride": [400], "conv_kernel": [400], "mask_time_prob": 0}
    config = tf.Wav2Vec2Config(**TEXT, **layers, num_conv_pos_embedding_groups=2)
    parts = tf.Wav2Vec2ForCTC(config), tf.Wav2Vec2FeatureExtractor(do_normalize=False)
    folder = saved(tmp_path / "model", *parts, mask_time_prob=0.1)
    sound = np.linspace(0, 1, 7 * 16000, dtype=np.float32)
    wavfile.write(tmp_path / "a.wav", 16000, sound)
    [[call]] = loaded(folder, data=tmp_path / "a.wav")[1]
    np.testing.assert_allclose(call.kwargs["input_values"][0], sound)


@pytest.mark.parametrize(
    "make",
    [
        bert,
        lambda: tf.RobertaModel(tf.RobertaConfig(**TEXT)),
        lambda: tf.GPT2LMHeadModel(tf.GPT2Config(**TEXT)),
        lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**GROUPED)),
        lambda: tf.T5EncoderModel(tf.T5Config(d_model=8, d_ff=8, num_layers=1)),
    ],
)
@pytest.mark.parametrize("data", [None, ["A text."]])
def test_a_folder_without_a_tokenizer_is_refused(tmp_path, make, data):
    with pytest.raises(numgap.InputError, match="Save the tokenizer beside the model"):
        loaded(saved(tmp_path, make()), data=data)


def test_token_ids_need_no_tokenizer(tmp_path):
    ids = torch.tensor([[7, 8, 9]])
    folder = saved(tmp_path, bert())
    assert loaded(folder, data={"input_ids": ids})[1][0][0].kwargs["input_ids"].equal(ids)
    assert loaded(folder, samples=[{"input_ids": ids}])[0].samples[0].kwargs["input_ids"].equal(ids)


def test_a_tokenizer_of_another_alphabet_needs_its_own_texts(tmp_path):
    folder = saved(tmp_path, bert(), tokenizer("ACGT"))
    with pytest.raises(numgap.InputError, match="does not know the words of the built-in"):
        loaded(folder)
    assert loaded(folder, data=["GAT"])[1][0][0].kwargs["input_ids"].tolist() == [[3, 1, 4]]


def test_stored_arrays_reach_the_parameters_of_forward(tmp_path):
    words = tf.BertTokenizer(vocab={"[PAD]": 0, "[UNK]": 1, "a": 2})
    folder = saved(tmp_path, bert(), words)
    ids, mask = torch.tensor([[7, 8, 0]]), torch.tensor([[1, 1, 0]])
    assert loaded(folder, data=[(ids, mask)])[1][0][0].kwargs["attention_mask"].equal(mask)
    named = {"input_ids": ids, "position_ids": ids + 1, "labels": ids}
    [[call]] = loaded(folder, data=named)[1]
    assert list(call.kwargs) == ["input_ids", "position_ids"]
    with pytest.raises(numgap.InputError, match="attention_mask has only zeros"):
        loaded(folder, data=[(ids, ids * 0, mask)])


def test_a_text_is_cut_only_where_the_models_positions_end(tmp_path):
    config = tf.RobertaConfig(**TEXT, max_position_embeddings=602)
    folder = saved(tmp_path, tf.RobertaModel(config), tokenizer())
    assert loaded(folder, data=["a" * 700])[1][0][0].kwargs["input_ids"].shape == (1, 600)
    folder = saved(tmp_path, tf.LlamaModel(tf.LlamaConfig(**GROUPED)), max_position_embeddings=9999)
    with pytest.raises(numgap.InputError, match="item 0 has 3,000 tokens"):
        loaded(folder, data=["a" * 3000])


def test_a_decoders_classifier_reads_the_last_token_and_not_the_padding(tmp_path):
    model = tf.GPT2ForSequenceClassification(tf.GPT2Config(**TEXT)).eval()
    spec, calls = loaded(saved(tmp_path, model, tokenizer()), data=["ab", "abcdef"])
    alone = model(**tokenizer()("ab", return_tensors="pt")).logits
    torch.testing.assert_close(spec.model(**calls[0][0].kwargs).logits, alone)


DECODERS = {
    "neo": (lambda: tf.GPTNeoConfig(**NEO, window_size=4), False),
    "neo_in_its_window": (lambda: tf.GPTNeoConfig(**NEO), True),
    "sliding": (lambda: tf.MistralConfig(**GROUPED, sliding_window=4), True),
    "lfm2": (lambda: tf.Lfm2Config(**GROUPED, layer_types=["conv", "full_attention"]), False),
    "mamba": (lambda: tf.MambaConfig(vocab_size=99, hidden_size=8, num_hidden_layers=1), False),
}


@pytest.mark.parametrize("name", DECODERS)
@torch.no_grad()
def test_decoding_gives_the_models_own_logits(tmp_path, name):
    make, has_cache = DECODERS[name]
    model = tf.AutoModelForCausalLM.from_config(make()).eval()
    prompts = ["Hi", "Once upon"]
    spec, calls = loaded(saved(tmp_path, model, tokenizer()), data=prompts, steps=5)
    assert (spec.unroll is not None) == has_cache
    for prompt, own in zip(prompts, calls, strict=True):
        text = tokenizer()(prompt, return_tensors="pt").input_ids
        for _ in range(5):
            text = torch.cat([text, model(text).logits[:, -1:].argmax(-1)], 1)
        outputs = [spec.model(*call.args, **call.kwargs) for call in own]
        logits = torch.cat(outputs, 1) if has_cache else outputs[0].logits[:, : text.shape[1]]
        torch.testing.assert_close(logits, model(text).logits, rtol=1e-4, atol=1e-4)


def test_a_model_with_a_recurrent_state_is_compared(tmp_path):
    model = tf.MambaForCausalLM(DECODERS["mamba"][0]())
    folder = saved(tmp_path, model, tokenizer())
    result = numgap.compare(folder, target="fp16", data=["Hi", "Why"], steps=1)
    assert result.task.predictions == 7 and result.passes(min_snr=30)


@pytest.mark.parametrize("prompt", ["ab", "abcd"])
def test_an_encoders_decoder_runs_on_its_own_tokens(tmp_path, prompt):
    config = tf.T5Config(vocab_size=99, d_model=8, d_ff=8, num_layers=1, decoder_start_token_id=0)
    model = tf.T5ForConditionalGeneration(config).eval()
    spec, [[call]] = loaded(saved(tmp_path, model, tokenizer()), data=[prompt], steps=3)
    tokens, mask = call.kwargs["decoder_input_ids"], call.kwargs["attention_mask"]
    assert model(**call.kwargs).logits.argmax(-1)[:, :-1].equal(tokens[:, 1:])
    assert tokens.shape[1] >= 4 and tokens.shape != mask.shape and spec.task == "classify"


def llava(folder):
    words = tokenizer()
    words.add_special_tokens({"additional_special_tokens": ["<image>"]})
    config = tf.LlavaConfig(
        vision_config=tf.CLIPVisionConfig(**VISION),
        text_config=tf.LlamaConfig(**GROUPED),
        image_token_index=words.convert_tokens_to_ids("<image>"),
        vision_feature_layer=-1,
    )
    options = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = tf.LlavaProcessor(tf.CLIPImageProcessor(**IMAGE), words, patch_size=8, **options)
    return saved(folder, tf.LlavaForConditionalGeneration(config), processor)


def clip(folder):
    text = TEXT | {"eos_token_id": 2, "bos_token_id": 0, "initializer_range": 0.02}
    config = tf.CLIPConfig(text_config=text, vision_config=VISION, projection_dim=8)
    processor = tf.CLIPProcessor(tf.CLIPImageProcessor(**IMAGE), tokenizer())
    return saved(folder, tf.CLIPModel(config), processor)


@pytest.mark.parametrize("make", [llava, clip])
def test_a_model_of_images_and_texts_gets_both(tmp_path, make):
    result = numgap.compare(make(tmp_path), target="fp16")
    modules = " ".join(site.module for site in result.sites)
    assert "vision" in modules and ("language_model" in modules or "text_model" in modules)
    assert result.samples == 2 and result.task.kind == "classify"
    short, long = (calls[0].kwargs for calls in loaded(tmp_path, data=["Hi", "Why not"])[1])
    assert short["pixel_values"].any() and short["input_ids"].shape == long["input_ids"].shape
    assert long["attention_mask"].sum() - short["attention_mask"].sum() == 5


def test_a_network_that_would_not_run_is_named(tmp_path):
    with pytest.raises(numgap.InputError, match=r"vision_tower of .* does not run on input_ids"):
        loaded(llava(tmp_path), data={"input_ids": torch.tensor([[7, 8]])})


def test_an_input_that_numgap_cannot_make_is_named(tmp_path):
    folder = saved(tmp_path, tf.LayoutLMModel(tf.LayoutLMConfig(**TEXT)), tokenizer())
    with pytest.raises(numgap.InputError, match="also takes bbox"):
        loaded(folder)
    data = {"input_ids": torch.tensor([[7, 8]]), "bbox": torch.ones(1, 2, 4).int()}
    assert loaded(folder, data=data)[1][0][0].kwargs["bbox"].shape == (1, 2, 4)
