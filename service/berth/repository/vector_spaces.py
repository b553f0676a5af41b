"""Judges whether two versions' vectors belong in one index, from their manifests alone.

Every release has stored what a model computes for the same three texts: its probes. So no model
is loaded, and the judgement does not depend on where a model came from.
"""

import math
from pathlib import Path

from berth.errors import BerthError
from berth.repository.manifest import Manifest, Vectors, read_manifest
from berth.repository.prompts import chosen_prompt, chosen_route, prompt_of_type

VECTOR_TASKS = ("embedding", "sparse_embedding", "multi_vector_embedding")


# Distances are relative to the vectors' length, and limits depend on the probes' precision. The
# float limit accepts a checkpoint that was saved again in bf16, but not one that was trained
# further.
_MAX_DISTANCE = {"fp32": 0.03, "fp16": 0.03, "bf16": 0.03}
_MAX_INT8_DISTANCE = 0.12
_FEWEST_VALUES = 8


def why_other_space(live_folder: Path, other: Manifest) -> str | None:
    """Why `other`'s vectors do not belong in an index that the version in `live_folder` built.

    None if they do, or if `other` gives no vectors. What cannot be told counts as another space.
    """
    if other.task not in VECTOR_TASKS:
        return None
    try:
        live = read_manifest(live_folder)
    except BerthError:
        return "that version's manifest cannot be read, so the two cannot be compared"
    ours, theirs = _indexing_options(live), _indexing_options(other)
    for option in ours:
        if ours[option] != theirs[option]:
            return f"its {option} is {theirs[option]!r}, not {ours[option]!r}"
    return _why_other_model(live, other)


def _indexing_options(manifest: Manifest) -> dict[str, object]:
    """What shapes a document's vector outside the graph, by its name in a message."""
    defaults, vectors = manifest.defaults, manifest.vectors or Vectors()
    default = chosen_prompt(manifest, defaults)
    for_documents = prompt_of_type("document", manifest.all_prompts)
    return {
        "default prompt": default,
        "prompt for documents": default if for_documents is None else for_documents,
        "number of dimensions": defaults.get("dimensions", manifest.outputs[0].shape[-1]),
        "normalize": vectors.normalized or defaults.get("normalize", False),
        "include_prompt": not (vectors.skips_prompt and (default or for_documents)),
        "default route": chosen_route(vectors, defaults),
        "window": defaults.get("window"),
        "aggregate": defaults.get("aggregate", "mean"),
    }


def _why_other_model(live: Manifest, other: Manifest) -> str | None:
    ours, theirs = _stored_values(live), _stored_values(other)
    shared = sorted(ours.keys() & theirs.keys())
    if len(shared) < _FEWEST_VALUES:  # Sparse vectors with other terms, or a tiny --max-length.
        if live.source.revision == other.source.revision:
            return None
        return "it is another checkpoint, and its vectors of the same texts have little in common"
    first, second = [ours[place] for place in shared], [theirs[place] for place in shared]
    length = max(math.hypot(*first), math.hypot(*second))
    distance = math.dist(first, second) / (length or 1)
    if distance <= max(_max_distance(live), _max_distance(other)):
        return None
    return f"its vectors of the same texts differ by {distance:.0%} of their length"


def _max_distance(manifest: Manifest) -> float:
    precision = "fp32" if manifest.fp32_probes else manifest.precision
    return _MAX_DISTANCE.get(precision, _MAX_INT8_DISTANCE)


def _stored_values(manifest: Manifest) -> dict[tuple[int, int], float]:
    """The probes' values by text and output index, without texts that --max-length truncated."""
    width = int(manifest.outputs[0].shape[-1])
    values, first_text = {}, 0
    for probe in manifest.fp32_probes or manifest.probes:
        lengths = [sum(mask) for mask in probe.inputs["attention_mask"]]
        vectors_per_text = 1 if manifest.has_output_per_sequence else max(lengths)
        for index, value in zip(probe.indices, probe.values, strict=True):
            row, place = divmod(index, vectors_per_text * width)
            if lengths[row] < manifest.limits.max_length:
                values[first_text + row, place] = value
        first_text += len(lengths)
    return values
