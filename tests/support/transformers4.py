"""The real transformers 4, in the environment that `make test` gives it.

Run as a script there, this saves tokenizers and reports the ids that it then reads from them.
"""

import json
import subprocess
import sys
from pathlib import Path

PYTHON = Path(__file__).parents[2] / ".venv-transformers4/bin/python"
VERSION = "4.57.6"


def save_and_read(jobs, texts, max_length):
    """For each job's `folder`, the model inputs of each text or pair.

    The folder's files are first loaded as the class `kind` with the settings `given`, and saved.
    Then the files named in `removed` go, and `edits` are made to tokenizer_config.json.
    """
    assert PYTHON.exists(), "transformers 4 is not installed. Run: make test"
    request = json.dumps([jobs, texts, max_length], default=str)
    outcome = subprocess.run(
        [PYTHON, "-P", __file__], input=request, capture_output=True, text=True, timeout=300
    )
    assert outcome.returncode == 0, outcome.stderr
    return json.loads(outcome.stdout)


def evaluate(expression):
    """The value of an expression that may use `transformers` and `inspect`."""
    program = f"import inspect, json, transformers; print(json.dumps({expression}))"
    return json.loads(subprocess.run([PYTHON, "-c", program], capture_output=True).stdout)


def _run(texts, max_length, folder, kind, given, removed, edits):
    import transformers

    assert transformers.__version__ == VERSION
    getattr(transformers, kind).from_pretrained(folder, **given).save_pretrained(folder)
    for name in removed:
        Path(folder, name).unlink()
    path = Path(folder, "tokenizer_config.json")
    settings = json.loads(path.read_text()) | edits
    path.write_text(json.dumps({k: v for k, v in settings.items() if edits.get(k) != "absent"}))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    options = {"truncation": True, "max_length": max_length, "return_offsets_mapping": True}
    return [dict(tokenizer(text, pair, **options)) for text, pair in texts]


if __name__ == "__main__":
    jobs, texts, max_length = json.load(sys.stdin)
    json.dump([_run(texts, max_length, **job) for job in jobs], sys.stdout)
