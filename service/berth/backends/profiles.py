"""The shapes that a TensorRT engine is built for."""

from dataclasses import dataclass

from berth.repository.manifest import Manifest

Shape = tuple[int, ...]

_SHORTEST_BUCKET = 16
_OPT = {"batch": 8, "sequence": 128, "masks": 1}


@dataclass(frozen=True)
class Profile:
    min: Shape
    opt: Shape
    max: Shape


def shape_profiles(manifest: Manifest, max_rows: int, max_masks: int) -> dict[str, Profile]:
    """The shape range of each input. It always covers the manifest's probes."""
    length = manifest.limits.max_length
    largest = {"batch": max_rows, "sequence": length, "masks": min(max_masks, length)}
    for probe in manifest.probes:
        for spec in manifest.inputs:
            rows = probe.inputs[spec.name]
            for axis, size in zip(spec.shape, (len(rows), len(rows[0])), strict=True):
                largest[str(axis)] = max(largest[str(axis)], size)
    opt = {axis: min(size, largest[axis]) for axis, size in _OPT.items()}
    return {
        spec.name: Profile(
            min=(1,) * len(spec.shape),
            opt=tuple(opt[str(axis)] for axis in spec.shape),
            max=tuple(largest[str(axis)] for axis in spec.shape),
        )
        for spec in manifest.inputs
    }


def length_buckets(max_length: int) -> list[int]:
    """Lengths to pad to: 16, 24, 32, 48... Few shapes, and padding is at most a third."""
    powers = (_SHORTEST_BUCKET << shift for shift in range(max_length.bit_length()))
    lengths = (length for power in powers for length in (power, power * 3 // 2))
    return [*(length for length in lengths if length < max_length), max_length]
