"""Runs a version's description on Berth's own kernels."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from berth.backends.base import Backend, Floats, Session, Version
from berth.backends.native import why_unavailable
from berth.backends.picks import Picker
from berth.backends.settings import BackendSettings
from berth.errors import BerthError
from berth.repository.description import read_description
from berth.repository.manifest import Manifest
from berth.tokenization.batch import TokenBatch

if reason := why_unavailable():
    raise BerthError(f"--backend native needs Berth's own kernels, and {reason}.")

from berth.backends.native import _core
from berth.backends.native.plan import Keep, record_plan
from berth.backends.native.shared import SharedArrays

# A head with more outputs than this is assumed to score the whole vocabulary.
_WIDEST_HEAD = 4096


class NativeBackend(Backend):
    runs_in_caller = True

    def __init__(self, settings: BackendSettings) -> None:
        super().__init__(settings)
        self._pool = _core.Pool(self.intra_op_threads)

    def open(self, version: Version) -> Session:
        return NativeSession(version, self._pool)

    def memory_factors(self, manifest: Manifest) -> tuple[float, float]:
        held = 2.05 if manifest.precision in ("fp16", "bf16") else 1.05
        if int(manifest.outputs[0].shape[-1]) > _WIDEST_HEAD:
            held *= 1.5  # Tied to the embeddings, the decoder is stored once and held twice.
        return held, held + 1


class NativeSession(Session):
    def __init__(self, version: Version, pool: _core.Pool) -> None:
        encoder, manifest = read_description(version.contents), version.manifest
        if encoder is None:
            raise BerthError(
                "it has only an ONNX graph, which --backend native does not run: it was traced, "
                "imported, or exported by Berth 0.1.0. Use --backend auto."
            )
        fastest = _core.instruction_sets()[0]
        with _keeping(version) as keep:
            self._plan = record_plan(encoder, manifest.limits.max_length, fastest, keep)
        self._pool, self._picker = pool, Picker.of(encoder.head)
        # Without this input, the graph reads every token as of type 0.
        self._has_token_types = any(spec.name == "token_type_ids" for spec in manifest.inputs)

    def run(self, batch: TokenBatch, *, intra_op: bool = False) -> Floats:
        ids, (positions, counts) = batch.input_ids, self._picker.positions(batch)
        types = batch.types() if self._has_token_types else 0 * ids
        packed = _core.Batch(ids, types, batch.lengths, positions, counts)
        return self._plan.run(packed, self._pool if intra_op else None)


@contextmanager
def _keeping(version: Version) -> Iterator[Keep | None]:
    if not version.open_shared:
        yield None
        return
    stored = sum(map(len, version.contents.values()))
    with closing(SharedArrays(version.open_shared(), stored)) as shared:
        yield shared.keep
