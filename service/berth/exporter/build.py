"""Source, graph, checks, repository: the steps of one export."""

import logging
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from berth import __version__
from berth.backends.cores import usable_cores
from berth.backends.onnx_runtime import OnnxRuntime
from berth.engine.model import load_tensorizer
from berth.engine.probes import replay_probes
from berth.errors import BerthError
from berth.exporter.checks.gate import Gate
from berth.exporter.checks.parity import Verifier
from berth.exporter.checks.sample import load_sample
from berth.exporter.checks.tokenizer import TextReference, check_tokenizer
from berth.exporter.converters.base import Description, Maker
from berth.exporter.converters.direct import Direct
from berth.exporter.converters.imported import Imported
from berth.exporter.onnx import tensorrt_plan
from berth.exporter.onnx.builder import Graph
from berth.exporter.options import ExportOptions
from berth.exporter.sources.checkpoint import open_checkpoint
from berth.exporter.tensors import input_specs, output_spec
from berth.repository.layout import GRAPH_FILE, TOKENIZER_FILE, Reference, Repository
from berth.repository.manifest import Check, Limits, Manifest, Source, write_manifest
from berth.repository.publishing import check_publishable, publish
from berth.tasks import TASKS
from berth.text.tensorizer import Tensorizer

logger = logging.getLogger(__name__)


def build_and_publish(
    repository: Repository,
    options: ExportOptions,
    path: Path,
    tokenizer: Path | None,
    source: Source,
) -> Reference:
    wanted = options.reference
    if options.target == "tensorrt":
        tensorrt_plan.check_can_build()
    with TemporaryDirectory(prefix="berth-") as scratch:
        maker = _choose_maker(options, path, tokenizer, Path(scratch))
        manifest = manifest_of(maker.description, options, source)
        check_publishable(repository, wanted, manifest)
        built = Path(scratch, "fp32")
        built.mkdir()
        tensorizer = _add_tokenizer(built, manifest, maker.description)
        sample = None
        if options.precision != "fp32":  # Now, so that a bad file costs no graph.
            task = TASKS[manifest.task](manifest, tensorizer)
            sample = load_sample(task, options.validation_file)
        logger.info("%s: writing the %s graph for %s", wanted, manifest.architecture, manifest.task)
        maker.build(manifest, Graph()).save(built)
        _verify(wanted, built, manifest, maker)
        if sample:
            reduced = Gate(maker, manifest, options, built, sample).first_to_pass()
            built, manifest.precision = reduced.folder, options.precision
            _verify(wanted, built, manifest, maker)
            manifest.checks.append(reduced.check)
        if options.target == "tensorrt":
            _add_plan(wanted, built, manifest)
        write_manifest(built, manifest)
        return publish(repository, wanted, built)


def _choose_maker(
    options: ExportOptions, path: Path, tokenizer: Path | None, scratch: Path
) -> Maker:
    if options.is_onnx_file:
        return Imported(path, tokenizer or path.parent, options)
    checkpoint = open_checkpoint(path, tokenizer, options.casing)
    if not checkpoint.needs_torch:
        return Direct(checkpoint, options)
    from berth.exporter.converters.traced import Traced

    return Traced(checkpoint, options, scratch)


def manifest_of(made: Description, options: ExportOptions, source: Source) -> Manifest:
    purpose, limits = made.purpose, made.limits
    return Manifest(
        exported_by=f"berth {__version__}",
        created=int(time.time()),
        source=source,
        settings=options.settings,
        architecture=made.architecture,
        task=purpose.task,
        labels=purpose.labels,
        multi_label=purpose.multi_label,
        vectors=purpose.sentence_modules.vectors if purpose.sentence_modules else None,
        target=options.target,
        layout=made.layout,
        limits=limits,
        special_tokens=made.tokenizer.special_tokens,
        tokenizing=made.tokenizer.tokenizing(purpose.cross_encoder.prompt),
        inputs=input_specs(purpose.task, limits, segments=made.takes_segments),
        outputs=[output_spec(purpose.task, limits, made.width)],
    )


def _add_tokenizer(built: Path, manifest: Manifest, made: Description) -> Tensorizer:
    tokenizer = made.tokenizer.for_task(manifest.task, lowercase=made.purpose.lowercase)
    (built / TOKENIZER_FILE).write_text(tokenizer.to_str(), encoding="utf-8")
    tensorizer = load_tensorizer(built, manifest)
    manifest.checks.append(check_tokenizer(tensorizer, _text_reference(manifest, made)))
    return tensorizer


def _text_reference(manifest: Manifest, made: Description) -> TextReference:
    return TextReference(made.tokenizer, manifest, lowercase=made.purpose.lowercase)


def _verify(wanted: Reference, built: Path, manifest: Manifest, maker: Maker) -> None:
    """Check the files as a server would load them, and record the outcome in `manifest`."""
    logger.info("%s: checking lengths and batching in %s", wanted, manifest.precision)
    backend = OnnxRuntime(built / GRAPH_FILE, usable_cores())
    tensorizer = load_tensorizer(built, manifest)
    if manifest.precision == "fp32":
        _decide_padding(manifest, Verifier(manifest, tensorizer, backend), maker.description)
    verifier = Verifier(manifest, tensorizer, backend)
    # Only fp32 can be held against transformers, so that check stands for what is made from it.
    inherited = [check for check in manifest.checks if check.name in ("tokenizer", "transformers")]
    manifest.checks = [*verifier.check_graph(), *inherited]
    if manifest.precision == "fp32" and (original := maker.original()):
        logger.info("%s: comparing with transformers", wanted)
        texts = _text_reference(manifest, maker.description)
        manifest.checks.append(verifier.check_against_transformers(original, texts))
    manifest.probes = verifier.probes()


def _decide_padding(manifest: Manifest, verifier: Verifier, made: Description) -> None:
    if manifest.limits.fixed_length:
        if not verifier.ignores_padding():
            raise BerthError(
                "the graph has a fixed length, and padding changes its output, so nothing was "
                "published. Export it with a dynamic length, or check --inputs and the pad token."
            )
    elif not (made.must_ignore_padding or verifier.ignores_padding()):
        logger.warning("Padding changes the output, so only rows of one length will share a batch.")
        manifest.limits.paddable = False


def _add_plan(wanted: Reference, built: Path, manifest: Manifest) -> None:
    if manifest.limits != Limits(max_length=manifest.limits.max_length):
        raise BerthError("--target tensorrt needs a graph that takes padded batches of any shape.")
    logger.info("%s: building and checking the TensorRT plan, which can take minutes", wanted)
    with tensorrt_plan.build_plan(built, manifest) as backend:
        Verifier(manifest, load_tensorizer(built, manifest), backend).check_graph()
        replay_probes(backend, manifest)
    manifest.checks.append(Check(name="tensorrt_plan", measured=dict(tensorrt_plan.built_with())))
