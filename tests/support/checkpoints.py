"""Small random checkpoints, saved by transformers itself, with tokenizers of all three kinds."""

import io
import json
import re
import string
from pathlib import Path

import sentencepiece
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import ByteLevelBPETokenizer

SENTENCES = [
    "The ferry left at dawn, and nobody on the quay was sorry to see it go.",
    "Where is the key? The key is under the mat.",
    "Every tide brings 12 new boats into the old harbour.",
    "The cat sat on the mat. The sky is blue, and the rain is a filler.",
    "Très bien, merci! Größe und Straße.",
    "図書館は 九時に 開きます 请查 订单 AB20481 的 状态",
]
TOKENIZER_KINDS = {
    "bert": "wordpiece",
    "distilbert": "wordpiece",
    "ernie": "wordpiece",
    "electra": "wordpiece",
    "roberta": "bpe",
    "xlm-roberta": "sentencepiece",
    "camembert": "sentencepiece",
}
DECODERS = ("llama", "mistral", "qwen2", "qwen3", "gemma3_text")
# Whose tokenizer each of the others borrows.
TOKENIZER_OF = {
    "albert": "bert",
    "deberta-v2": "bert",
    "gte": "xlm-roberta",
    "modernbert": "roberta",
    "mpnet": "roberta",
    "nomic_bert": "bert",
    **dict.fromkeys(DECODERS, "roberta"),
}
DEBERTA_V3 = {
    "relative_attention": True,
    "position_buckets": 16,
    "pos_att_type": ["p2c", "c2p"],
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
    "position_biased_input": False,
}
OWN_VALUES = {
    "deberta-v2": DEBERTA_V3,
    "electra": {"embedding_size": 16},
    "ernie": {"use_task_id": True},
    # One layer of each kind, and a window that most texts outgrow.
    "modernbert": {"global_attn_every_n_layers": 2, "local_attention": 8},
    "llama": {"num_key_value_heads": 2},
    "mistral": {"num_key_value_heads": 1, "sliding_window": 9},
    "qwen2": {"num_key_value_heads": 2},
    "qwen3": {"num_key_value_heads": 2, "head_dim": 14},
    "gemma3_text": {
        "num_key_value_heads": 1,
        "head_dim": 10,
        "query_pre_attn_scalar": 7,
        "sliding_window": 9,
        "layer_types": ["sliding_attention", "full_attention"],
    },
}
MODEL_CLASSES = {
    "classification": transformers.AutoModelForSequenceClassification,
    "regression": transformers.AutoModelForSequenceClassification,
    "question_answering": transformers.AutoModelForQuestionAnswering,
    "fill_mask": transformers.AutoModelForMaskedLM,
    "token_classification": transformers.AutoModelForTokenClassification,
    "embedding": transformers.AutoModel,
    "sparse_embedding": transformers.AutoModelForMaskedLM,
    "multi_vector_embedding": transformers.AutoModel,
    "language_model": transformers.AutoModelForCausalLM,
    None: transformers.AutoModel,
}


def has_head(family, task):
    """Whether transformers has a class for it."""
    return transformers.CONFIG_MAPPING[family] in MODEL_CLASSES[task]._model_mapping


def write_vocabulary(folder, kind):
    """Only the files that a tokenizer had before tokenizer.json."""
    if kind == "wordpiece":
        letters = sorted(
            {*string.ascii_lowercase, *string.digits, *"".join(SENTENCES).lower()} - {" "}
        )
        words = sorted(set(re.findall("[a-z]+", " ".join(SENTENCES).lower())))
        specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        pieces = dict.fromkeys([*specials, *letters, *(f"##{c}" for c in letters), *words])
        (folder / "vocab.txt").write_text("\n".join(pieces) + "\n", encoding="utf-8")
    elif kind == "bpe":
        bpe = ByteLevelBPETokenizer()
        specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
        bpe.train_from_iterator(SENTENCES, 500, 1, show_progress=False, special_tokens=specials)
        bpe.save_model(str(folder))
    else:
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(SENTENCES * 5),
            model_writer=model,
            vocab_size=150,
            hard_vocab_limit=False,
            character_coverage=1.0,
            minloglevel=2,
        )
        (folder / "sentencepiece.bpe.model").write_bytes(model.getvalue())


def make_checkpoint(
    folder,
    family="bert",
    task="classification",
    *,
    edit=None,
    vocabulary_only=False,
    save=None,
    **config,
):
    """`edit` may change the model before it is saved; `save` goes to save_pretrained."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    lender = TOKENIZER_OF.get(family, family)
    write_vocabulary(folder, TOKENIZER_KINDS[lender])
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder, config=transformers.AutoConfig.for_model(lender)
    )
    if not vocabulary_only:
        tokenizer.save_pretrained(folder)

    values = {
        "vocab_size": max(tokenizer.get_vocab().values()) + 1,
        "pad_token_id": tokenizer.pad_token_id,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "hidden_dim" if family == "distilbert" else "intermediate_size": 48,
        "max_position_embeddings": 128,
        "num_labels": {"classification": 3, "regression": 1}.get(task, 2),
    }
    values |= OWN_VALUES.get(family, {})
    if task == "token_classification":
        del values["num_labels"]
        values["id2label"] = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))
    torch.manual_seed(0)
    model = MODEL_CLASSES[task].from_config(
        transformers.AutoConfig.for_model(family, **values | config)
    )
    with torch.no_grad():
        # As initialised, biases are zero and norms are one, which would hide their loss.
        for parameter in model.parameters():
            parameter += 0.15 * torch.randn_like(parameter)
        if edit:
            edit(model)
    model.save_pretrained(folder, **save or {})
    if task == "embedding":
        write_modules(folder, model.config.hidden_size, model.config.max_position_embeddings - 2)
    if task == "sparse_embedding":
        write_splade_modules(folder, model.config.max_position_embeddings - 2)
    if task == "multi_vector_embedding":
        # Berth refuses unattended expansion on DeBERTa, and beyond these tiny sliding windows.
        attends = family in ("deberta-v2", "modernbert", "mistral", "gemma3_text")
        write_pylate_modules(folder, model.config.hidden_size, attend_to_expansion_tokens=attends)
    return folder


def write_pylate_modules(folder, hidden_size, size=11, **settings):
    """A random projection, and the files that PyLate saves with it."""
    kinds = {"": "sentence_transformers.models.Transformer", "1_Dense": "pylate.models.Dense.Dense"}
    files = {
        "modules.json": [
            {"idx": i, "name": str(i), "path": path, "type": kind}
            for i, (path, kind) in enumerate(kinds.items())
        ],
        "sentence_bert_config.json": {"max_seq_length": 99, "do_lower_case": False},
        "config_sentence_transformers.json": {
            "model_type": "ColBERT",
            "prompts": {"query": "", "document": ""},
            "similarity_fn_name": "MaxSim",
            "query_prefix": "1 ",
            "document_prefix": "2 ",
            "query_length": 24,
            "document_length": 100,
            "attend_to_expansion_tokens": False,
            "skiplist_words": list(string.punctuation),
            **settings,
        },
        "1_Dense/config.json": {
            "in_features": hidden_size,
            "out_features": size,
            "bias": False,
            "activation_function": "torch.nn.modules.linear.Identity",
        },
    }
    write_json_files(folder, files)
    weight = torch.randn(size, hidden_size, generator=torch.Generator().manual_seed(0))
    save_file({"linear.weight": weight}, folder / "1_Dense/model.safetensors")


def write_modules(folder, hidden_size, max_length):
    """Mean pooling and normalising, as releases of sentence-transformers before 5.4 saved them."""
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    files = {
        "modules.json": [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (kind, path) in enumerate(paths.items())
        ],
        "sentence_bert_config.json": {"max_seq_length": max_length, "do_lower_case": False},
        "config_sentence_transformers.json": {"prompts": {"query": "where is "}},
        "1_Pooling/config.json": {
            "word_embedding_dimension": hidden_size,
            "pooling_mode_mean_tokens": True,
        },
    }
    write_json_files(folder, files)


def write_splade_modules(folder, max_length):
    """As releases of sentence-transformers before 5.4 saved them."""
    paths = {"MLMTransformer": "", "SpladePooling": "1_SpladePooling"}
    package = "sentence_transformers.sparse_encoder.models"
    files = {
        "modules.json": [
            {"idx": i, "name": str(i), "path": path, "type": f"{package}.{kind}.{kind}"}
            for i, (kind, path) in enumerate(paths.items())
        ],
        "sentence_bert_config.json": {"max_seq_length": max_length, "do_lower_case": False},
        "config_sentence_transformers.json": {"model_type": "SparseEncoder"},
        "1_SpladePooling/config.json": {
            "pooling_strategy": "max",
            "activation_function": "relu",
            "word_embedding_dimension": None,
        },
    }
    write_json_files(folder, files)


def write_json_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))


def balance_labels(folder, texts):
    """Centres a BERT classifier's logits on `texts`. A random one gives every text one label."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(texts, padding=True, truncation=True, max_length=128, return_tensors="pt")
    with torch.no_grad():
        model.classifier.bias -= model(**inputs).logits.mean(0)
    model.save_pretrained(folder)
    return folder


def constant_output(*values):
    """An `edit` after which a BERT classifier gives `values` for every text."""

    def edit(model):
        model.classifier.weight.zero_()
        model.classifier.bias.copy_(torch.tensor(values))

    return edit


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
