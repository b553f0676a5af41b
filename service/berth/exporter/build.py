"""Checkpoint, graph, checks, repository: the steps of one export."""

import logging
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from berth import __version__
from berth.backends.cores import usable_cores
from berth.backends.onnx_runtime import OnnxRuntime
from berth.engine.model import load_tensorizer
from berth.exporter.checkpoint import Checkpoint, open_checkpoint
from berth.exporter.graph.heads import build_graph, input_specs, output_spec
from berth.exporter.options import ExportOptions
from berth.exporter.purpose import decide_purpose
from berth.exporter.verification import Verifier, torch_is_installed
from berth.repository.layout import GRAPH_FILE, TOKENIZER_FILE, Reference, Repository
from berth.repository.manifest import Limits, Manifest, Source, write_manifest
from berth.repository.publishing import check_publishable, publish

logger = logging.getLogger(__name__)


def build_and_publish(
    repository: Repository, options: ExportOptions, folder: Path, source: Source
) -> Reference:
    wanted = options.reference
    checkpoint = open_checkpoint(folder)
    manifest = _describe(checkpoint, options, source)
    check_publishable(repository, wanted, manifest)
    with TemporaryDirectory(prefix="berth-") as scratch:
        built = Path(scratch)
        logger.info("%s: writing the %s graph for %s", wanted, manifest.architecture, manifest.task)
        build_graph(checkpoint, manifest.task).save(built)
        (built / TOKENIZER_FILE).write_text(checkpoint.tokenizer.to_str(), encoding="utf-8")
        _verify(wanted, built, manifest, checkpoint)
        write_manifest(built, manifest)
        return publish(repository, wanted, built)


def _describe(checkpoint: Checkpoint, options: ExportOptions, source: Source) -> Manifest:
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
        limits=Limits(max_length=purpose.max_length),
        special_tokens=checkpoint.special_tokens,
        inputs=input_specs(checkpoint, purpose.task),
        outputs=[output_spec(checkpoint, purpose.task)],
    )


def _verify(wanted: Reference, built: Path, manifest: Manifest, checkpoint: Checkpoint) -> None:
    """Check the files as a server would load them, and record the outcome in `manifest`."""
    logger.info("%s: checking lengths and batching", wanted)
    backend = OnnxRuntime(built / GRAPH_FILE, usable_cores())
    verifier = Verifier(manifest, load_tensorizer(built, manifest), backend)
    manifest.checks += verifier.check_graph()
    if torch_is_installed():
        logger.info("%s: comparing with transformers", wanted)
        manifest.checks.append(verifier.check_against_transformers(checkpoint))
    manifest.probes = verifier.probes()
