"""Checkpoint, graph, checks, repository: the steps of one export."""

import logging
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from tokenizers import normalizers

from berth import __version__
from berth.backends.cores import usable_cores
from berth.backends.onnx_runtime import OnnxRuntime
from berth.engine.model import load_tensorizer
from berth.engine.probes import replay_probes
from berth.exporter import tensorrt_plan
from berth.exporter.checkpoint import Checkpoint, open_checkpoint
from berth.exporter.graph.builder import Graph
from berth.exporter.graph.heads import build_graph, input_specs, output_spec
from berth.exporter.options import ExportOptions
from berth.exporter.precision.gate import Gate
from berth.exporter.purpose import decide_purpose
from berth.exporter.verification import Verifier, torch_is_installed
from berth.repository.layout import GRAPH_FILE, TOKENIZER_FILE, Reference, Repository
from berth.repository.manifest import Check, Limits, Manifest, Source, write_manifest
from berth.repository.publishing import check_publishable, publish
from berth.text.tokenizer import parse_tokenizer

logger = logging.getLogger(__name__)


def build_and_publish(
    repository: Repository, options: ExportOptions, folder: Path, source: Source
) -> Reference:
    wanted = options.reference
    if options.target == "tensorrt":
        tensorrt_plan.check_can_build()
    checkpoint = open_checkpoint(folder)
    manifest = describe(checkpoint, options, source)
    check_publishable(repository, wanted, manifest)
    with TemporaryDirectory(prefix="berth-") as scratch:
        built = Path(scratch, "fp32")
        built.mkdir()
        logger.info("%s: writing the %s graph for %s", wanted, manifest.architecture, manifest.task)
        build_graph(checkpoint, manifest, Graph()).save(built)
        (built / TOKENIZER_FILE).write_text(_tokenizer(checkpoint, manifest), encoding="utf-8")
        _verify(wanted, built, manifest, checkpoint)
        if options.precision != "fp32":
            reduced = Gate(checkpoint, manifest, options, built).first_to_pass()
            built, manifest.precision = reduced.folder, options.precision
            _verify(wanted, built, manifest, checkpoint)
            manifest.checks.append(reduced.check)
        if options.target == "tensorrt":
            _add_plan(wanted, built, manifest)
        write_manifest(built, manifest)
        return publish(repository, wanted, built)


def describe(checkpoint: Checkpoint, options: ExportOptions, source: Source) -> Manifest:
    purpose = decide_purpose(checkpoint, options)
    return Manifest(
        exported_by=f"berth {__version__}",
        created=int(time.time()),
        source=source,
        settings=options.settings,
        architecture=checkpoint.config.model_type,
        task=purpose.task,
        labels=purpose.labels,
        multi_label=purpose.multi_label,
        vectors=purpose.vectors,
        target=options.target,
        layout="padded" if options.target == "tensorrt" else "unpadded",
        limits=Limits(max_length=purpose.max_length),
        special_tokens=checkpoint.special_tokens,
        inputs=input_specs(checkpoint, purpose.task),
        outputs=[output_spec(checkpoint, purpose.task)],
    )


def _tokenizer(checkpoint: Checkpoint, manifest: Manifest) -> str:
    tokenizer = parse_tokenizer(checkpoint.tokenizer.to_str())
    if manifest.vectors and checkpoint.sentence_modules.lowercase:
        later = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *later])
    return str(tokenizer.to_str())


def _verify(wanted: Reference, built: Path, manifest: Manifest, checkpoint: Checkpoint) -> None:
    """Check the files as a server would load them, and record the outcome in `manifest`."""
    logger.info("%s: checking lengths and batching in %s", wanted, manifest.precision)
    backend = OnnxRuntime(built / GRAPH_FILE, usable_cores())
    verifier = Verifier(manifest, load_tensorizer(built, manifest), backend)
    # Only fp32 can be held against transformers, so that check stands for what is made from it.
    inherited = [check for check in manifest.checks if check.name == "transformers"]
    manifest.checks = [*verifier.check_graph(), *inherited]
    if manifest.precision == "fp32" and torch_is_installed():
        logger.info("%s: comparing with transformers", wanted)
        manifest.checks.append(verifier.check_against_transformers(checkpoint))
    manifest.probes = verifier.probes()


def _add_plan(wanted: Reference, built: Path, manifest: Manifest) -> None:
    logger.info("%s: building and checking the TensorRT plan, which can take minutes", wanted)
    with tensorrt_plan.build_plan(built, manifest) as backend:
        Verifier(manifest, load_tensorizer(built, manifest), backend).check_graph()
        replay_probes(backend, manifest)
    manifest.checks.append(Check(name="tensorrt_plan", measured=dict(tensorrt_plan.built_with())))
