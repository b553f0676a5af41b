"""A version's manifest, before its graph has been checked."""

import time

from pydantic import JsonValue

from berth import __version__
from berth.exporter.converters.base import ModelInfo
from berth.repository.manifest import Manifest, Source, TensorSpec


def manifest_of(
    info: ModelInfo, source: Source, settings: dict[str, JsonValue], target: str
) -> Manifest:
    config, limits, head = info.config, info.limits, info.config.task.head
    fixed = {
        "batch": limits.fixed_batch,
        "sequence": limits.fixed_length,
        "masks": limits.fixed_masks,
    }

    def shape(per: str) -> list[int | str]:
        return [fixed[axis] or axis for axis in dict.fromkeys(["batch", per])]

    inputs = {"input_ids": "sequence", "attention_mask": "sequence"}
    if info.takes_token_types:
        inputs["token_type_ids"] = "sequence"
    if head.per == "masks":
        inputs["mask_positions"] = "masks"
    output = TensorSpec(name=head.output, dtype="float32", shape=[*shape(head.per), config.width])
    return Manifest(
        exported_by=f"berth {__version__}",
        created=int(time.time()),
        source=source,
        settings=settings,
        architecture=info.architecture,
        task=config.task.name,
        labels=config.labels,
        multi_label=config.multi_label,
        vectors=config.vectors,
        spans=info.spans,
        target=target,
        layout=info.layout,
        limits=limits,
        attention_length=info.attention_length,
        special_tokens=info.tokenizer.special_tokens,
        tokenizing=info.tokenizer.tokenizing(config.cross_encoder.prompt, config.chat),
        inputs=[TensorSpec(name=n, dtype="int64", shape=shape(per)) for n, per in inputs.items()],
        outputs=[output],
    )
