"""Small models of transformers, loaded from their folders as hf:NAME is."""

import linecache

import pytest
import tokenizers
import torch
import transformers
from browsing import opened, visit_every_view
from support import run_numgap

import numgap

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}


def tokenizer():
    letters = {chr(code): code - 31 for code in range(32, 127)} | {"[PAD]": 0}
    plain = tokenizers.Tokenizer(tokenizers.models.BPE(letters, [], unk_token="[PAD]"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=plain, pad_token="[PAD]")


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


@pytest.fixture
def gpt2(tmp_path):
    config = transformers.GPT2Config(vocab_size=96, n_embd=32, n_layer=2, n_head=2)
    config.update({"initializer_range": 0.5, "bos_token_id": 0, "eos_token_id": 0})
    return saved(tmp_path / "gpt2", transformers.GPT2LMHeadModel(config), tokenizer())


def test_a_head_with_one_score_is_no_classifier(tmp_path):
    config = transformers.BertConfig(vocab_size=96, num_hidden_layers=1, num_labels=1, **SIZES)
    folder = saved(tmp_path, transformers.BertForSequenceClassification(config), tokenizer())
    result = numgap.compare(folder, target="fp16")
    assert result.task is None and result.passes(min_snr=30)


def test_an_encoder_with_its_tokenizer_and_a_csv_file(tmp_path):
    config = transformers.BertConfig(vocab_size=96, num_hidden_layers=1, **SIZES)
    folder = saved(tmp_path / "bert", transformers.BertModel(config), tokenizer())
    (tmp_path / "a.csv").write_text("ID;Review\r\n1;Fine.\r\n\r\n2;Far too long\r\n", "utf-8-sig")
    done = run_numgap(
        "compare", f"hf:{folder}", "--target", "bf16", "--data", "a.csv", cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    for part in ("over 2 embeddings", "a.csv:4", "as padding", "modeling_bert.py", "--data a.csv"):
        assert part in " ".join(done.stdout.split())
    assert numgap.compare(folder, target="bf16").samples == 4


def test_a_vision_model_on_the_built_in_photographs(tmp_path):
    config = transformers.ViTConfig(image_size=32, num_hidden_layers=1, **SIZES)
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    folder = saved(tmp_path, transformers.ViTForImageClassification(config), processor)
    result = numgap.compare(folder, target="bf16")
    assert (result.task.kind, result.task.predictions) == ("classify", 2)
    with pytest.raises(numgap.InputError, match="takes images, and not texts"):
        numgap.compare(folder, target="bf16", data=["a text"])


def test_whispers_encoder_on_the_built_in_speech(tmp_path):
    layers = {
        f"{side}_{key}": 2
        for side in ("encoder", "decoder")
        for key in ("layers", "attention_heads")
    }
    config = transformers.WhisperConfig(d_model=16, max_source_positions=100, **layers)
    extractor = transformers.WhisperFeatureExtractor(chunk_length=2)
    result = numgap.compare(
        saved(tmp_path, transformers.WhisperModel(config), extractor), target="bf16"
    )
    assert result.samples == 2 and 0.99 < result.task.cosine < 1


def test_decoding_with_the_cache_gives_what_the_whole_text_gives(gpt2, browser, tmp_path):
    result = numgap.compare(gpt2, target="bf16", data=["Once", "Why not"], steps=3, out=tmp_path)
    [prompt] = (["Once", "Why not"][number] for number in result.data.examined)
    model = transformers.GPT2LMHeadModel.from_pretrained(gpt2).eval()
    text = tokenizer()(prompt, return_tensors="pt").input_ids
    for _ in range(3):
        text = torch.cat([text, model(text).logits[:, -1:].argmax(-1)], 1)
    step = max(step for _, step in result._tensors)
    last = result.tensors([s for s in result.sites if s.module == "model.lm_head"][-1], step)
    wanted = model(text).logits[0, len(prompt) - 1 + step]
    torch.testing.assert_close(last.reference[0, -1], wanted, rtol=1e-4, atol=1e-4)
    assert [step.step for step in result.steps] == [0, 1, 2, 3] and result.samples == 2
    assert result.task.predictions == 8
    assert list(result.steps[-1].layers) == ["model.transformer.h.0", "model.transformer.h.1"]
    with opened(browser, tmp_path / "report.html") as page:
        assert "h.1" in visit_every_view(page)["steps"]


def test_a_cache_position_that_sticks_is_blamed_on_its_line_and_step(gpt2):
    def lower(exported):
        """From the fifth token after a prompt of four, the last layer writes its keys too early."""
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
        from executorch.exir import to_edge_transform_and_lower

        graph = exported.graph
        write = [node for node in graph.nodes if "index_copy" in str(node.target)][-2]
        with graph.inserting_before(write):
            stuck = graph.call_function(torch.ops.aten.clamp.default, (write.args[2], None, 7))
        stuck.meta = write.meta | {"val": write.args[2].meta["val"]}
        write.update_arg(2, stuck)
        exported.graph_module.recompile()
        return to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])

    result = numgap.compare(gpt2, target="xnnpack", data=["Once"], steps=7, lower=lower)
    [finding] = result.findings
    assert (finding.module, finding.evidence["first_step"]) == ("model.transformer.h.1.attn", 5)
    assert "self.keys" in linecache.getline(finding.lines[0].file, finding.lines[0].line)
    assert [step.snr_db > 80 for step in result.steps] == [True] * 5 + [False] * 3
    first, second = result.steps[5].layers.values()
    assert first > 80 > second


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("hf:", {}, "name after hf: is missing"),
        (".", {}, "has no config.json"),
        ("hf:.", {}, "transformers cannot load"),
        ("model.py", {"steps": 3}, "--steps is for a language model"),
        ("model.py", {"task": "sing"}, "There is no task"),
    ],
)
def test_what_cannot_be_loaded_is_refused(tmp_path, monkeypatch, model, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(numgap.InputError, match=message):
        numgap.compare(model, target="bf16", **options)
