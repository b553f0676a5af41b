"""What a checkpoint's folder holds. A wrong one is refused here, before anything slow is done."""

import json
import re
import shlex
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from berth.errors import BerthError, first_line
from berth.exporter.sources.colbert_config import STANFORD_METADATA, is_colbert, read_colbert_config
from berth.exporter.sources.json_files import read_json
from berth.exporter.sources.router import ROUTER_CONFIG
from berth.exporter.sources.sentence_config import (
    has_logit_score,
    has_pooling,
    is_splade,
    listed_modules,
)
from berth.exporter.sources.stack import Stack, read_stack
from berth.model.families import without_own_code
from berth.tasks import TASKS

CONFIG = "config.json"
TOKENIZER, TOKENIZER_SETTINGS, VOCABULARY = "tokenizer.json", "tokenizer_config.json", "vocab.txt"
SAFETENSORS, PICKLE = "model.safetensors", "pytorch_model.bin"
ADAPTER, MODULES = "adapter_config.json", "modules.json"
SETFIT = ("config_setfit.json", "model_head.pkl")
MODEL2VEC_HEADS = ("head.safetensors", "pipeline.skops")
TOKENIZER_FILES = [
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "chat_template.jinja",
]
# sentence-transformers keeps each module in a numbered folder.
MODULE_FILES = [
    MODULES,
    "sentence_*_config.json",
    "config_sentence_transformers.json",
    STANFORD_METADATA,
    ROUTER_CONFIG,
    f"[0-9]_*/{ROUTER_CONFIG}",
    "[0-9]_*/config.json",
    "[0-9]_*/model.safetensors",
]
MERGE = "Merge it with peft's merge_and_unload(), and save the result to a new folder."

# Values of config.json that Berth cannot serve, with what to do about each.
_REFUSED = {
    # transformers' quantization loaders fetch kernels from the hub.
    "quantization_config": (
        "config.json has a quantization_config. Export the unquantized checkpoint."
    ),
    "pruned_heads": (
        "config.json has pruned_heads, which transformers now ignores. "
        "Write the model as ONNX with transformers 4, and export that file."
    ),
}
# Bounds the search for a model's folder, in case the user gave a huge directory.
_MOST_PLACES_SEARCHED = 2000
_MOST_SUGGESTED = 3
_LFS_POINTER = b"version https://git-lfs"


def check_settings(
    folder: Path, *, as_base: bool = False, route: str | None = None
) -> Stack | None:
    """Checks a checkpoint's config files, without reading its weights.

    Returns the modules to serve, if sentence-transformers' files list them. With `as_base`, the
    checkpoint is a base for training or for an adapter, so its head and modules are not checked.
    """
    if (folder / ADAPTER).exists():
        raise BerthError(f"{folder} holds an adapter, which cannot be a base. {MERGE}")
    stack = None if as_base else check_served_whole(folder, route)
    if stack and stack.is_static:
        return stack
    values = read_config(stack.encoder_folder if stack else folder)
    if "vocab_size" not in values and "image_size" in values:
        raise BerthError(f"a {values['model_type']} model is not a text encoder.")
    if values["model_type"] == "extractor":
        raise BerthError("this is a GLiNER2 model. Berth serves only GLiNER's span models.")
    if not as_base and is_colbert(folder):
        read_colbert_config(folder)
    return stack


def adapters_below(folder: Path) -> list[Path]:
    """The subfolders in which peft saved named adapters. A Trainer's earlier saves do not count."""
    folders = (path.parent for path in folder.glob(f"*/{ADAPTER}"))
    return sorted(one for one in folders if not one.name.startswith("checkpoint-"))


def check_served_whole(folder: Path, route: str | None = None) -> Stack | None:
    if any((folder / name).exists() for name in SETFIT):
        raise BerthError(
            "this is a SetFit model, whose labels come from a head that Berth cannot serve "
            "(model_head.pkl). To serve only its embeddings, export a copy without "
            f"{' and '.join(SETFIT)}."
        )
    if head := next((name for name in MODEL2VEC_HEADS if (folder / name).exists()), None):
        raise BerthError(
            f"this is a model2vec classifier, whose labels come from a head that Berth cannot "
            f"serve ({head}). To serve only its embeddings, export a copy without that file."
        )
    return read_stack(folder, route)


def check_says_its_task(folder: Path) -> None:
    saved_as = str((read_config(folder).get("architectures") or ["unnamed class"])[0])
    names_a_head = any(saved_as.endswith(task.head.saved_as) for task in TASKS.values())
    if names_a_head or any(
        says(folder) for says in (has_pooling, is_splade, has_logit_score, is_colbert)
    ):
        return
    advice = f"If it has a trained head, give --task: {', '.join(TASKS)}."
    if saved_as.endswith("ForCausalLM"):
        advice = "Give --task embedding, or for a yes/no reranker, --task regression."
    raise BerthError(f"the checkpoint ({saved_as}) does not say what its task is. {advice}")


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / CONFIG
    if not path.exists():
        raise BerthError(_no_config(folder))
    try:
        values = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise BerthError(f"{path} is not a JSON object: {first_line(error)}") from error
    for key, message in _REFUSED.items():
        if values.get(key):
            raise BerthError(message)
    if "model_type" not in values:
        raise BerthError(f"{path} has no model_type. Give the folder that save_pretrained wrote.")
    # This setting would make transformers load an arbitrary file.
    if values.pop("transformers_weights", None) not in (None, *_with_index(SAFETENSORS)):
        raise BerthError(
            f"config.json sets transformers_weights, and Berth reads only {SAFETENSORS}. "
            "Rename the weights file to that, and remove the setting."
        )
    return without_own_code(values) if values.get("auto_map") else values


def has_weights(folder: Path) -> bool:
    return any(
        (folder / name).exists() for name in (*_with_index(SAFETENSORS), *_with_index(PICKLE))
    )


def check_has_weights(folder: Path, hub_id: str | None = None) -> None:
    if path := next(filter(Path.is_file, (folder / SAFETENSORS, folder / PICKLE)), None):
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise BerthError(f"{path} is only a Git LFS pointer. Run: git lfs pull")
    if has_weights(folder):
        return
    fix = "Give the folder that save_pretrained wrote."
    if hub_id:
        fix = f"If it has an ONNX file, download that, and export it with --tokenizer {hub_id}."
    elif graph := min(chain(folder.glob("*.onnx"), folder.glob("onnx/*.onnx")), default=None):
        arguments = shlex.join([str(graph), "--tokenizer", str(folder)])
        fix = f"To export its ONNX file, give {arguments} and --task."
    elif other := min(chain(folder.glob("*.h5"), folder.glob("*.msgpack")), default=None):
        fix = f"Convert {other.name} to PyTorch's weights with transformers 4."
    elif other := min(folder.glob("*.safetensors"), default=None):
        fix = f"If {other.name} is the whole model, name it {SAFETENSORS}."
    raise BerthError(f"{hub_id or folder} has no {SAFETENSORS} or {PICKLE}. {fix}")


def holder_of(name: str, folder: Path) -> Path:
    """Returns the folder to read the file `name` from.

    That is `folder`, or its parent if `folder` is an `onnx` subfolder and only the parent has the
    file.
    """
    parent = folder.absolute().parent
    is_above = folder.absolute().name == "onnx" and (parent / name).exists()
    return parent if is_above and not (folder / name).exists() else folder


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(name)) for name in (TOKENIZER, "vocab.*", "*.model"))


def check_has_tokenizer(folder: Path) -> None:
    if not has_tokenizer(folder):
        found = _tokenizer_near(folder)
        fix = shlex.quote(str(found)) if found else "a hub id, a folder or a vocab.txt"
        raise BerthError(
            f"{folder} has no tokenizer. Save it there, or give berth export --tokenizer {fix}."
        )


def _with_index(name: str) -> tuple[str, str]:
    return name, f"{name}.index.json"


def _no_config(folder: Path) -> str:
    said = f"{folder} has no {CONFIG}."
    if any(folder.glob("[0-9]*/manifest.json")) or (folder / ".versions.json").exists():
        return f"{said} It is in a model repository, so it is already exported: berth serve --repo."
    if graph := min(folder.glob("*.onnx"), default=None):
        return f"{said} To export its ONNX file, give {shlex.quote(str(graph))} and --task."
    inside = [path for path in _subfolders(folder) if _holds_a_model(path)]
    if saves := [path for path in inside if re.fullmatch(r"checkpoint-[0-9]+", path.name)]:
        last = max(saves, key=lambda path: int(path.name.rpartition("-")[2]))
        if best := [path for path in saves if path.name == _best_checkpoint(last)]:
            return f"{said} It is a Trainer's output. Give its best model: {_arguments(best[0])}"
        return f"{said} It is a Trainer's output. Give a checkpoint, such as {_arguments(last)}"
    if not inside:
        return f"{said} Give the folder that save_pretrained wrote."
    what = " It is an MLflow model." if (folder / "MLmodel").exists() else ""
    return f"{said}{what} Give {' or '.join(map(_arguments, sorted(inside)[:_MOST_SUGGESTED]))}"


def _subfolders(folder: Path) -> list[Path]:
    """Lists subfolders up to two levels down, which reaches a hub cache's snapshots."""
    found = [folder]
    looks_left = _MOST_PLACES_SEARCHED
    for parent in found:
        if len(parent.relative_to(folder).parts) == 2 or looks_left <= 0:
            break
        with suppress(OSError):
            paths = list(islice(parent.iterdir(), looks_left))
            looks_left -= len(paths)
            if parent == folder or not _holds_a_model(parent):
                found += [path for path in paths if path.is_dir() and path.name[0] != "."]
    return found[1:]


def _holds_a_model(folder: Path) -> bool:
    with suppress(OSError):
        return (folder / ADAPTER).exists() or b'"model_type"' in (folder / CONFIG).read_bytes()
    return False


def _best_checkpoint(last: Path) -> str:
    state = read_json(dict[str, Any], last / "trainer_state.json", absent="{}")
    return Path(state.get("best_model_checkpoint") or "").name


def _arguments(folder: Path) -> str:
    tokenizer = None if has_tokenizer(folder) or listed_modules(folder) else _tokenizer_near(folder)
    return shlex.join([str(folder), *(["--tokenizer", str(tokenizer)] if tokenizer else [])])


def _tokenizer_near(folder: Path) -> Path | None:
    """Looks for a tokenizer nearby, where MLflow or a training script would have saved it."""
    parent = folder.parent
    places = (parent / "components/tokenizer", folder / "tokenizer", parent / "tokenizer", parent)
    return next(filter(has_tokenizer, places), None)
