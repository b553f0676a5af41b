"""Every key that transformers and sentence-transformers write. test_adapters.py has peft's.

A key is honoured, is refused by name, or changes no answer. Each comes with a value other than its
default, which the tests try. A release that writes a new key fails here until it is listed.
"""

import inspect
import json
import shutil

import pytest
import sentence_transformers
import transformers
from pytest import approx
from sentence_transformers.sentence_transformer import modules

from berth.errors import BerthError
from berth.model.families import FAMILIES
from berth.model.families.bert import Bert
from berth.repository.manifest import read_manifest
from tests.support import transformers4
from tests.support.checkpoints import edit_json, make_checkpoint
from tests.support.oracle import Oracle
from tests.support.parity import assert_matches_transformers, sample_inputs
from tests.support.serving import export_to, open_engine, predictor

words = str.split

# config.json. These give a model its weights' shapes, or say what it is, so every test tries them.
SHAPE = words("""
    architectures model_type vocab_size hidden_size dim embedding_size num_hidden_layers n_layers
    num_attention_heads n_heads intermediate_size hidden_dim max_position_embeddings pad_token_id
    id2label use_task_id task_type_vocab_size transformers_version tokenizer_class
""")
CONFIG_HONOURED = {
    "hidden_act": "relu",
    "activation": "relu",
    "layer_norm_eps": 0.1,
    "type_vocab_size": 3,
    "sinusoidal_pos_embds": True,
    "problem_type": "multi_label_classification",
    "tie_word_embeddings": False,
}
CONFIG_TRACED = ["is_decoder", "add_cross_attention"]  # See test_traced.py.
CONFIG_REFUSED = {
    "auto_map": {"AutoModel": "custom.Model"},
    "position_embedding_type": "relative_key",
    "pruned_heads": {"0": [1]},
    "quantization_config": {"quant_method": "bitsandbytes"},
    "transformers_weights": "other.safetensors",
    "sbert_ce_default_activation_function": "torch.nn.modules.activation.Tanh",
}
CONFIG_IDLE = {
    **dict.fromkeys(
        words("""
            attention_dropout attention_probs_dropout_prob classifier_dropout dropout qa_dropout
            hidden_dropout_prob seq_classif_dropout summary_last_dropout initializer_range
        """),
        0.5,
    ),
    **dict.fromkeys(
        ["bos_token_id", "eos_token_id", "sep_token_id", "decoder_start_token_id"],
        7,
    ),
    **dict.fromkeys(
        words("""
            output_attentions output_hidden_states is_encoder_decoder tie_encoder_decoder
            torchscript tf_legacy_loss use_bfloat16 gradient_checkpointing
        """),
        True,
    ),
    "_name_or_path": "elsewhere",
    "chunk_size_feed_forward": 1,
    "cross_attention_hidden_size": 8,
    "dtype": "bfloat16",  # Berth computes in fp32, whatever the weights are stored as.
    "finetuning_task": "sst2",
    "label2id": {"other": 0},
    "prefix": "classify: ",
    "return_dict": True,
    "summary_activation": "tanh",
    "summary_type": "mean",
    "summary_use_proj": False,
    "task_specific_params": {"summarization": {"max_length": 8}},
    "use_cache": False,
}

# tokenizer_config.json. test_tokenizers.py holds the honoured ones to transformers 4.
TOKENIZER_HONOURED = words("""
    add_prefix_space added_tokens_decoder additional_special_tokens extra_special_tokens
    do_lower_case strip_accents tokenize_chinese_chars model_input_names model_max_length
    split_special_tokens truncation_side tokenizer_class bos_token cls_token eos_token mask_token
    pad_token sep_token unk_token
""")
# With a tokenizer.json, these are already in it. Without, transformers builds them in.
TOKENIZER_BUILT_IN = ["keep_accents", "split_by_punct", "trim_offsets", "unk_id"]
TOKENIZER_REFUSED = {
    "auto_map": {"AutoTokenizer": [None, "custom.Tokenizer"]},
    "do_basic_tokenize": False,
    "never_split": ["KEY"],
}
TOKENIZER_IDLE = {
    "add_bos_token": True,
    "backend": "other",
    "chat_template": "{{ messages }}",
    "clean_up_tokenization_spaces": True,
    "errors": "strict",
    "is_local": False,
    "local_files_only": True,
    "max_length": 8,
    "pad_to_multiple_of": 8,
    "padding_side": "left",  # No text is padded when it is alone.
    "remove_space": False,
    "sp_model_kwargs": {},
    "stride": 2,
    "truncation_strategy": "only_second",
}
NOT_SETTINGS = {"self", "args", "kwargs", "vocab", "merges", "_spm_precompiled_charsmap"}
NOT_SETTINGS |= {"vocab_file", "merges_file", "tokenizer_file"}
TOKENIZERS = words("""
    Bert DistilBert Roberta XLMRoberta Camembert Electra Albert MPNet DebertaV2
""")

# sentence-transformers. test_embedding.py, test_cross_encoders.py and test_stacks.py try
# the honoured ones.
SENTENCE_HONOURED = words("""
    max_seq_length do_lower_case pooling_mode in_features out_features bias activation_function
    prompts default_prompt_name similarity_fn_name activation_fn include_prompt truncate_dim
""")
SENTENCE_IDLE = ["__version__", "embedding_dimension", "unpad_inputs", "keep_in_fp32_modules"]
SENTENCE_REFUSED = {
    "sentence_bert_config.json": {
        "transformer_task": "fill-mask",
        "modality_config": {"message": {"method": "forward"}},
        "module_output_name": "sentence_embedding",
        "processing_kwargs": {"text": {"max_length": 8}},
        "query_length": 8,
        "document_length": 8,
        "query_expansion": {"length": 8},
        "model_args": {"num_hidden_layers": 1},
        "tokenizer_args": {"do_lower_case": False},
    },
    "2_Dense/config.json": {"use_residual": True, "module_input_name": "token_embeddings"},
    "config_sentence_transformers.json": {"model_type": "Other"},
}


def unlisted(keys, *lists):
    return sorted(set(keys).difference(*lists))


def test_every_key_of_a_config_is_listed():
    names = [name for name, family in FAMILIES.items() if issubclass(family, Bert)]
    written = {key for name in names for key in transformers.AutoConfig.for_model(name).to_dict()}
    written |= {
        *transformers4.evaluate(
            f"[k for n in {names} for k in transformers.AutoConfig.for_model(n).to_dict()]"
        )
    }
    for_generating = transformers4.evaluate("list(transformers.GenerationConfig().to_dict())")
    lists = (SHAPE, CONFIG_HONOURED, CONFIG_TRACED, CONFIG_REFUSED, CONFIG_IDLE, for_generating)
    assert unlisted(written, *lists) == []


def test_every_key_of_a_tokenizers_config_is_listed(checkpoints):
    classes = [getattr(transformers, f"{name}Tokenizer") for name in TOKENIZERS]
    written = {key for kind in classes for key in inspect.signature(kind.__init__).parameters}
    written |= {
        *transformers4.evaluate(
            f"[k for n in {TOKENIZERS} for end in ('Tokenizer', 'TokenizerFast')"
            " for k in inspect.signature(getattr(transformers, n + end).__init__).parameters]"
        )
    }
    for folder in checkpoints.values():
        written |= json.loads((folder / "tokenizer_config.json").read_text()).keys()
    lists = (TOKENIZER_HONOURED, TOKENIZER_BUILT_IN, TOKENIZER_REFUSED, TOKENIZER_IDLE)
    assert unlisted(written, NOT_SETTINGS, *lists) == []


@pytest.fixture(scope="module")
def sentence_folder(tmp_path_factory, checkpoints):
    stack = [
        modules.Transformer(str(checkpoints["vectors"])),
        modules.Pooling(32),
        modules.Dense(32, 32),
    ]
    folder = tmp_path_factory.mktemp("sentences")
    model = sentence_transformers.SentenceTransformer(modules=stack, device="cpu")
    model.save(str(folder), create_model_card=False)
    return folder


def test_every_key_of_sentence_transformers_is_listed(sentence_folder, checkpoints):
    kinds = (modules.Transformer, modules.Pooling, modules.Dense, modules.Normalize)
    written = {key for kind in kinds for key in kind.config_keys}
    for model in (
        sentence_transformers.SentenceTransformer(str(sentence_folder), truncate_dim=4),
        sentence_transformers.CrossEncoder(str(checkpoints["score"])),
    ):
        written |= model._get_model_config().keys()
    assert unlisted(written, SENTENCE_HONOURED, SENTENCE_IDLE, *SENTENCE_REFUSED.values()) == []


@pytest.mark.parametrize("family", ["bert", "distilbert", "electra", "roberta"])
@pytest.mark.parametrize("task", ["classification", "fill_mask"])
def test_honoured_values_give_transformers_answers(tmp_path, repo, family, task):
    own = transformers.AutoConfig.for_model(family).to_dict()
    values = {key: value for key, value in CONFIG_HONOURED.items() if key in own}
    export_to(repo, make_checkpoint(tmp_path / "model", family, task, **values), max_length=100)
    with open_engine(repo) as engine:
        oracle = Oracle(tmp_path / "model", task)
        assert_matches_transformers(predictor(engine, "model"), oracle, task, 100)


@pytest.mark.parametrize("family", ["bert", "distilbert", "electra", "roberta"])
def test_idle_values_change_neither_transformers_answers_nor_berths(tmp_path, repo, family):
    folder = make_checkpoint(tmp_path / "model", family)
    before = Oracle(folder, "classification")
    edit_json(folder / "config.json", **CONFIG_IDLE)
    edit_json(folder / "tokenizer_config.json", **TOKENIZER_IDLE)
    after = Oracle(folder, "classification")
    for text in sample_inputs("classification"):
        assert after.logits(text).tolist() == approx(before.logits(text).tolist(), abs=1e-5)
    export_to(repo, folder, max_length=100)
    with open_engine(repo) as engine:
        assert_matches_transformers(predictor(engine, "model"), before, "classification", 100)


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        (file, key, value)
        for file, values in {
            "config.json": CONFIG_REFUSED,
            "tokenizer_config.json": TOKENIZER_REFUSED,
            **SENTENCE_REFUSED,
        }.items()
        for key, value in values.items()
    ],
    ids=str,
)
def test_refused_values_are_named(tmp_path, repo, checkpoints, sentence_folder, file, key, value):
    source = sentence_folder if file in SENTENCE_REFUSED else checkpoints["score"]
    folder = shutil.copytree(source, tmp_path / "model")
    edit_json(folder / file, **{key: value})
    if file == "tokenizer_config.json":
        (folder / "tokenizer.json").unlink()
    with pytest.raises(BerthError, match="activation_fn" if key.startswith("sbert") else key):
        export_to(repo, folder)


@pytest.mark.parametrize("name", ["topics", "answers", "masks", "entities", "vectors"])
def test_the_tokenizers_length_is_the_default_for_every_task(tmp_path, repo, checkpoints, name):
    folder = shutil.copytree(checkpoints[name], tmp_path / "model")
    (folder / "sentence_bert_config.json").unlink(missing_ok=True)
    edit_json(folder / "tokenizer_config.json", model_max_length=24)
    export_to(repo, folder)
    export_to(repo, folder, max_length=64)
    assert [read_manifest(repo / f"model/{n}").limits.max_length for n in (1, 2)] == [24, 64]


@pytest.mark.parametrize(
    "label2id", [{"news": 1, "sport": 0, "weather": 2}, {"NEWS": 1, "SPORT": 0}], ids=str
)
def test_label_tables_that_disagree_need_labels(tmp_path, repo, checkpoints, label2id):
    folder = shutil.copytree(checkpoints["topics"], tmp_path / "model")
    edit_json(folder / "config.json", label2id=label2id)
    with pytest.raises(BerthError, match=r"output 0, and label2id makes it output 1.*--labels"):
        export_to(repo, folder)
    export_to(repo, folder, labels="sport,news,weather")
    assert read_manifest(repo / "model/1").labels == ["sport", "news", "weather"]
