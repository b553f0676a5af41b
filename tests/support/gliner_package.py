"""The real gliner package, in the environment that `make test` gives it.

Run as a script there, this saves random models and reports the entities that they find.
"""

import json
import subprocess
import sys
from pathlib import Path

PYTHON = Path(__file__).parents[2] / ".venv-gliner/bin/python"


def save_and_predict(models, requests):
    """For each of `models`, the entities of each request's texts.

    A model is the `folder` to save it in, the `encoder` to build it on, and gliner's `settings`.
    """
    assert PYTHON.exists(), "gliner is not installed. Run: make test"
    job = json.dumps([models, requests], default=str)
    outcome = subprocess.run(
        [PYTHON, "-P", __file__], input=job, capture_output=True, text=True, timeout=600
    )
    assert outcome.returncode == 0, outcome.stderr
    return json.loads(outcome.stdout.splitlines()[-1])


def _run(requests, folder, encoder, settings, is_early=False, noise=0.15):
    import torch
    from gliner import GLiNER, GLiNERConfig

    torch.manual_seed(0)
    model = GLiNER.from_config(GLiNERConfig(model_name=encoder, **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += noise * torch.randn_like(parameter)
    model.save_pretrained(folder, safe_serialization=not is_early)
    if is_early:  # As urchade/gliner_small-v2.1 is published: only the weights and a few settings.
        for path in Path(folder).iterdir():
            if path.name != "pytorch_model.bin":
                path.unlink()
        early = settings | {"model_name": encoder}
        Path(folder, "gliner_config.json").write_text(json.dumps(early))
    model = GLiNER.from_pretrained(folder)
    return [
        [model.predict_entities(text, **options) for text in texts] for texts, options in requests
    ]


if __name__ == "__main__":
    models, requests = json.load(sys.stdin)
    print(json.dumps([_run(requests, **model) for model in models]))
