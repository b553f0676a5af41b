"""Seeded models of real size, and texts for them, made with no network."""

import itertools
import random
import string
import subprocess
import sys
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers

from berth.engine.engine import Engine
from berth.engine.settings import Settings
from berth.repository.layout import Reference, Repository

_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_WORDS = ["".join(letters) for letters in itertools.product(string.ascii_lowercase[:13], repeat=4)]
_DEBERTA_V3 = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_attention_heads": 12,
    "num_hidden_layers": 12,
    "pooler_hidden_size": 768,
    "relative_attention": True,
    "position_buckets": 256,
    "position_biased_input": False,
    "pos_att_type": ["p2c", "c2p"],
    "norm_rel_ebd": "layer_norm",
    "share_att_key": True,
}
# transformers' defaults are the base size, but for DeBERTa.
CONFIGS = {
    "bert": {},
    "modernbert": {"cls_token_id": 2, "sep_token_id": 3, "bos_token_id": 2, "eos_token_id": 3},
    "deberta-v2": _DEBERTA_V3,
}
_TINY = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
_TINY |= {"num_hidden_layers": 2, "pooler_hidden_size": 32}
MAX_LENGTH, BATCH_ROWS = 512, 256


@dataclass(frozen=True)
class Trial:
    folder: Path
    device: str
    is_tiny: bool
    rounds: int
    faults: list[str] = field(default_factory=list)

    @contextmanager
    def surviving(self, what: str) -> Iterator[None]:
        """Time on a GPU is short, so a fault is noted and the rest still runs."""
        try:
            yield
        except (Exception, SystemExit):
            traceback.print_exc()
            self.faults.append(what)

    @property
    def repository(self) -> Path:
        return self.folder / "repo"

    def texts(self, count: int) -> list[str]:
        """80% sentences, 15% paragraphs and 5% of full length. Each word is one token."""
        rng, spans = random.Random(0), [(5, 45), (60, 220), (510, 510)]
        chosen = rng.choices(spans, [80, 15, 5], k=min(count, 24) if self.is_tiny else count)
        return [" ".join(rng.choices(_WORDS, k=rng.randint(*span))) for span in chosen]

    def checkpoint(self, family: str) -> Path:
        folder = self.folder / family
        if not (folder / "tokenizer.json").exists():
            vocabulary = {word: index for index, word in enumerate(_SPECIAL + _WORDS)}
            sizes = {"vocab_size": len(vocabulary), "pad_token_id": 0, "num_labels": 32}
            values = CONFIGS[family] | sizes | (_TINY if self.is_tiny else {})
            torch.manual_seed(0)
            config = transformers.AutoConfig.for_model(family, **values)
            model = transformers.AutoModelForSequenceClassification.from_config(config)
            model.save_pretrained(folder)
            transformers.BertTokenizer(vocabulary, model_max_length=MAX_LENGTH).save_pretrained(
                folder
            )
        return folder

    def export(self, wanted: list[tuple[str, str, str]]) -> None:
        """Each is a family, a precision and a target. A failed one costs only its own rows."""

        def export(source: Path, family: str, precision: str, target: str) -> None:
            name = name_of(family, precision, target)
            if (self.repository / name / "1").exists():
                return
            flags = [f"--repo={self.repository}", f"--name={name}", f"--target={target}"]
            flags += [f"--precision={precision}", f"--max-length={MAX_LENGTH}"]
            # Random weights make every call a close one. Parity is checked on the logits.
            flags += ["--min-agreement=0"] * (precision != "fp32")
            subprocess.run([sys.executable, "-m", "berth", "export", source, *flags], check=False)

        sources = [self.checkpoint(family) for family, _, _ in wanted]
        with ThreadPoolExecutor(len(wanted)) as threads:
            list(threads.map(export, sources, *zip(*wanted, strict=True)))

    def engine(self, name: str, backend: str) -> closing[Engine]:
        settings = Settings(backend=backend, device=self.device, max_batch_size=BATCH_ROWS)
        return closing(Engine(Repository(self.repository), settings, [Reference(name)]))

    def original(self, family: str, dtype: torch.dtype) -> torch.nn.Module:
        """With SDPA where transformers has it, which for DeBERTa it does not."""
        kind = transformers.AutoModelForSequenceClassification
        return kind.from_pretrained(self.checkpoint(family), dtype=dtype).to(self.device).eval()


def name_of(family: str, precision: str, target: str = "onnx") -> str:
    return f"{family}-{precision}-{target}"
