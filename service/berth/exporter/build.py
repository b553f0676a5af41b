"""The steps of one export: read the source, write the graph, check it, and publish it."""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory

from berth.disks import writing_to_tmpdir
from berth.errors import BerthError
from berth.exporter.checks.gate import Gate, Goal
from berth.exporter.checks.parity import check_plan, verify
from berth.exporter.checks.sample import load_sample
from berth.exporter.checks.serving import check_loads
from berth.exporter.checks.tokenizer import add_tokenizer
from berth.exporter.checks.verdict import Rechecking
from berth.exporter.converters.base import Converter
from berth.exporter.converters.direct import Direct
from berth.exporter.converters.gliner import Gliner
from berth.exporter.converters.imported import Imported
from berth.exporter.converters.static import Static
from berth.exporter.defaults import Changes, carried_from
from berth.exporter.manifests import manifest_of
from berth.exporter.onnx import tensorrt_plan
from berth.exporter.options import ExportOptions
from berth.exporter.sources.adapters import merge
from berth.exporter.sources.checkpoint import open_checkpoint
from berth.exporter.sources.gliner import is_gliner
from berth.exporter.sources.layout import check_says_its_task
from berth.exporter.sources.locating import Located
from berth.exporter.task_config import TaskOptions
from berth.repository.layout import Reference, Repository
from berth.repository.manifest import Manifest, Recheck, write_manifest
from berth.repository.origins import with_paths
from berth.repository.publishing import check_publishable, publish
from berth.repository.variants import move_int8_files
from berth.repository.vector_spaces import VECTOR_TASKS
from berth.tasks.agreement import agreement_of

logger = logging.getLogger(__name__)


def build_and_publish(
    repository: Repository, options: ExportOptions, changes: Changes, found: Located
) -> Reference:
    wanted, precision = options.reference, options.precision
    name_is_given = bool(options.name)
    if needs_plan := options.target == "tensorrt":
        tensorrt_plan.check_can_build()
    with writing_to_tmpdir(), TemporaryDirectory(prefix="berth-") as scratch:
        converter = _choose_converter(options, found, Path(scratch), padded=needs_plan)
        options.check_task(converter.info.config.task)
        source = with_paths(found.source, repository)
        manifest = manifest_of(converter.info, source, options.settings, options.target)
        manifest.staged = options.stage
        check_publishable(repository, wanted, manifest, name_is_given=name_is_given)
        built = Path(scratch, "fp32")
        built.mkdir()
        task = add_tokenizer(built, manifest, converter.info)
        # Check the defaults and read the sample now, so that bad ones fail before the graph is
        # built.
        stored = changes.checked(manifest, carried_from(repository, wanted.name), task.tensorizer)
        sample = None
        if precision != "fp32":
            sample = load_sample(
                task,
                options.validation_file,
                recheck=options.recheck,
                defaults=stored.defaults,
            )
        logger.info("%s: writing the %s graph for %s", wanted, manifest.architecture, manifest.task)
        converter.write(built, manifest)
        manifest = verify(wanted, built, manifest, converter)
        if sample and precision != "fp32":
            if (least := options.min_agreement) is None:
                least = agreement_of(task).minimum
            goal = Goal(precision, least, options.recheck)
            passed, agreement = Gate(
                wanted, converter, task, manifest, built, sample, goal
            ).fastest_to_pass()
            reduced = manifest.model_copy(update={"precision": precision})
            reduced = verify(wanted, passed.folder, reduced, converter)
            if rechecking := passed.verdict.rechecking:
                move_int8_files(passed.folder, built)
                manifest.recheck = _recheck(reduced, rechecking)
            else:
                if manifest.task in VECTOR_TASKS:
                    reduced.fp32_probes = manifest.probes
                built, manifest = passed.folder, reduced
            manifest.checks.append(agreement)
        if needs_plan:
            manifest.checks.append(check_plan(wanted, built, manifest))
        # Check again, since `berth configure` may have changed the defaults during this export.
        manifest = changes.checked(manifest, carried_from(repository, wanted.name), task.tensorizer)
        write_manifest(built, manifest)
        del converter  # Free its weights before the version is loaded, to lower peak memory.
        check_loads(wanted, built)
        return publish(repository, wanted, built, name_is_given=name_is_given)


def _recheck(int8: Manifest, rechecking: Rechecking) -> Recheck:
    return Recheck(
        threshold=rechecking.threshold,
        share=rechecking.tokens_run_again,
        probes=int8.probes,
        checks=int8.checks,
    )


def _choose_converter(
    options: ExportOptions, found: Located, scratch: Path, *, padded: bool
) -> Converter:
    asked = TaskOptions(options.task, options.labels, options.multi_label, options.max_length)
    if options.is_onnx_file:
        tokenizer = found.tokenizer or found.path.parent
        return Imported(
            found.path, tokenizer, options.casing, asked, options.inputs, options.outputs
        )
    if is_gliner(found.path):
        if padded:
            raise BerthError("--target tensorrt is not for GLiNER models. Leave out --target.")
        return Gliner(found, asked, options.casing)
    if found.stack and found.stack.is_static:
        return Static(found.stack, asked, found.tokenizer, "padded" if padded else "unpadded")
    folder = found.stack.encoder_folder if found.stack else found.path
    if found.base:
        logger.info("Merging the adapter into %s", found.base)
        (folder := scratch / "merged").mkdir()
        merge(found.path, found.base, folder)
        if not options.task:
            check_says_its_task(folder)
    checkpoint = open_checkpoint(folder, found.tokenizer, options.casing, found.stack)
    if checkpoint.family:
        return Direct(checkpoint, asked, "padded" if padded else "unpadded")
    from berth.exporter.converters.traced import Traced

    return Traced(checkpoint, asked, scratch)
