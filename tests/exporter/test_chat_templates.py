"""Embedders and yes/no rerankers that read their inputs in a chat template."""

import json

import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from berth.errors import BerthError
from berth.repository.manifest import read_manifest
from tests.support.checkpoints import edit_json, make_checkpoint
from tests.support.serving import export_to, open_engine, predictor

CHAT = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content FILTER }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>the key\n{% endif %}"
)
PAIR = (
    "<s>{{ messages[0].content if messages[0].role == 'system' else 'Is it' }}\n"
    "Where: {{ messages[-2].content }}\nThe: {{ messages[-1].content }}</s>\n<s>the sky"
)
TEXTS = ["The key is under the mat.", "", "  Très bien!\n", "?", "the rain " * 300]
QUERY = "Where is the key?"


def language_model(folder, template, family="qwen3", **config):
    make_checkpoint(folder, family, "language_model", vocab_size=600, **config)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["yes", "no", "<|im_start|>", "<|im_end|>"])
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("saved", [False, True], ids=["bare", "saved"])
@pytest.mark.parametrize("trim", ["", "| trim"])
def test_an_embedder(tmp_path, repo, saved, trim):
    folder = language_model(tmp_path / "model", CHAT.replace("FILTER", trim))
    theirs = SentenceTransformer(str(folder), device="cpu")
    if saved:
        theirs[0].processing_kwargs = {"chat_template": {"add_generation_prompt": True}}
        theirs.save(str(folder := tmp_path / "saved/model"))
    export_to(repo, folder, task=None if saved else "embedding")
    assert read_manifest(repo / "model/1").format == 2
    with open_engine(repo) as engine:
        for prompt in (None, "Find the key "):
            results = predictor(engine, "model")(TEXTS, prompt=prompt, overflow="truncate")
            for result, vector in zip(results, theirs.encode(TEXTS, prompt=prompt), strict=True):
                assert result["embedding"] == pytest.approx(vector.tolist(), abs=1e-4)
            assert [result["truncated"] for result in results] == [False] * 4 + [True]
            [shown] = predictor(engine, "model")(TEXTS[0], prompt=prompt, tokenize=True)
            assert shown["length"] == theirs.preprocess(TEXTS[:1], prompt)["input_ids"].shape[1]


@pytest.mark.parametrize("saved", [False, True], ids=["bare", "saved"])
@pytest.mark.parametrize(("family", "tied"), [("qwen3", False), ("gemma3_text", True)])
def test_a_yes_no_reranker(tmp_path, repo, saved, family, tied):
    folder = language_model(tmp_path / "model", PAIR, family, tie_word_embeddings=tied)
    prompts = {"prompts": {"query": "The ferry"}, "default_prompt_name": "query"} if saved else {}
    theirs = CrossEncoder(str(folder), device="cpu", **prompts)
    if saved:
        theirs.save(str(folder := tmp_path / "saved/model"))
    export_to(repo, folder, task=None if saved else "regression")
    expected = theirs.predict([(QUERY, text) for text in TEXTS]).tolist()
    for backend in ("auto", "onnxruntime", "torch"):
        with open_engine(repo, backend=backend, device="cpu") as engine:
            results = predictor(engine, "model")(TEXTS, query=QUERY, overflow="truncate")
            assert [result["score"] for result in results] == pytest.approx(expected, abs=1e-4)


def test_every_window_is_scored_inside_the_whole_template(tmp_path, repo):
    folder = language_model(tmp_path / "model", PAIR)
    export_to(repo, folder, task="regression")
    text = "The key is under the mat. The cat sat on the mat. Très bien, merci! " * 12
    with open_engine(repo) as engine:
        [result] = predictor(engine, "model")(text.strip(), query=QUERY, return_windows=True)
    # A later window keeps the space before its first word.
    pairs = [(QUERY, text[max(w["start"] - 1, 0) : w["end"]]) for w in result["windows"]]
    expected = CrossEncoder(str(folder), device="cpu").predict(pairs).tolist()
    assert (len(pairs) > 2, result["truncated"]) == (True, False)
    assert [window["score"] for window in result["windows"]] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("own", [None, "Find the law"])
def test_qwen3_reranker_with_the_ordinary_template_follows_its_model_card(tmp_path, repo, own):
    ordinary = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    folder = language_model(tmp_path / "model", ordinary, max_position_embeddings=512)
    instruction = (
        own or "Given a web search query, retrieve relevant passages that answer the query"
    )
    if own:
        theirs = CrossEncoder(str(folder), prompts={"law": own}, default_prompt_name="law")
        theirs.save(str(folder := tmp_path / "saved/model"))
    export_to(repo, folder, task="regression")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    text = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
        'and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        f"<|im_start|>user\n<Instruct>: {instruction}"
        f"\n<Query>: {QUERY}\n<Document>: {TEXTS[0]}<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    ids = torch.tensor([tokenizer.encode(text, add_special_tokens=False)])
    logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids).logits[0, -1]
    expected = logits[tokenizer.convert_tokens_to_ids(["no", "yes"])].softmax(0)[1].item()
    with open_engine(repo) as engine:
        [result] = predictor(engine, "model")(TEXTS[0], query=QUERY)
    assert result["score"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("template", "options", "cause"),
    [
        ("{{ messages[0].content }} {{ messages[0].content }}", {}, "exactly once"),
        ("{{ task }}: {{ messages[0].content }}", {}, "depends on `task`"),
        ("{{ raise_exception('no user') }}", {}, "the chat template fails: no user"),
        ("the key " * 20 + "{{ messages[0].content }}", {"max_length": 32}, "needs --max-length"),
    ],
)
def test_a_template_that_berth_cannot_follow_is_refused(tmp_path, repo, template, options, cause):
    with pytest.raises(BerthError, match=cause):
        export_to(repo, language_model(tmp_path / "model", template), task="embedding", **options)


def test_a_folder_saved_for_plain_text_ignores_the_tokenizers_template(tmp_path, repo):
    folder = make_checkpoint(tmp_path / "model", "qwen3", "embedding")
    edit_json(folder / "tokenizer_config.json", chat_template=CHAT.replace("FILTER", ""))
    export_to(repo, folder)
    manifest = json.loads((repo / "model/1/manifest.json").read_text())
    assert (manifest["tokenizing"]["chat"], manifest["format"]) == (None, 1)
