"""Starting or resuming a run: a first run with the owners, or one that is derived from a finished run."""

import os
from collections.abc import Sequence
from pathlib import Path
from unicodedata import normalize

from ucda.api.arguments import (
    ClassesSource,
    DeviceName,
    StrPath,
    create_dataset,
    format_parameter,
    isolate_call,
    list_paths,
    require_all_or_none,
    resolve_classes,
    select_training_device,
)
from ucda.api.runs import Run
from ucda.common.config import match_choice
from ucda.common.data.classes import ClassSet
from ucda.common.data.labelled_dataset import LabelledDataset
from ucda.common.errors import UserError, format_suggestion
from ucda.common.progress import logger
from ucda.common.protocol.messages import MAX_PURPOSE_LENGTH
from ucda.common.training import distributed
from ucda.server.federation import submission
from ucda.server.federation.directory import Federation
from ucda.server.finetune import run_finetuning
from ucda.server.inputs.anonymisation import Anonymiser, anonymise_frames, get_anonymiser_name
from ucda.server.inputs.continuation import inherit_first_run_overrides
from ucda.server.inputs.cost_estimate import check_cost_estimate
from ucda.server.inputs.derived_run import FinetuneRequest, create_or_resume_derived_run, open_finished_run
from ucda.server.inputs.dry_run import write_dry_run
from ucda.server.inputs.new_run import AdaptRequest, create_or_resume_run
from ucda.server.run.answers import is_answers_path
from ucda.server.run.overrides import Overrides, SettingsSource, read_overrides
from ucda.server.run.stored_run import StoredRun
from ucda.simulation import runner


@isolate_call
def run_adaptation(
    images: StrPath,
    *,
    classes: ClassesSource | None = None,
    output_directory: StrPath,
    previous_run: StrPath | None = None,
    sources: StrPath | Sequence[StrPath] = (),
    federation: StrPath | None = None,
    share_images: bool = False,
    owners: str | Sequence[str] = (),
    purpose: str = "",
    blur: bool | None = None,
    anonymiser: Anonymiser | str | None = None,
    student: str | None = None,
    settings: SettingsSource = None,
    ignore_mask: StrPath | None = None,
    validation_images: StrPath | None = None,
    validation_labels: StrPath | None = None,
    encoding: StrPath | None = None,
    dry_run: bool = False,
    device: DeviceName = "auto",
) -> Run:
    """Refine the owners' models on unlabelled images, and distil them into one student.

    The same call again resumes an interrupted run, or returns a finished one.

    Args:
        images: A directory of target images and videos, or one video.
        classes: The name of a class set, a class file, or a list of class names. Required unless
            `previous_run` is given.
        output_directory: The run directory, which is new, empty or this run's.
        previous_run: A finished run to continue, which is not changed. Only the images that are new since
            then are sent, and its student, classes, settings, labels and ignore mask carry over.
        sources: One source file for each owner that runs in this process.
        federation: A federation directory, instead of `sources`.
        share_images: Consent that the federation's owners receive the images.
        owners: The names on the federation's roster that take part. By default all do.
        purpose: What the run is for, which each owner is shown.
        blur: Whether owners get the images with faces and number plates blurred. The default is true in a
            federation or with `anonymiser`.
        anonymiser: Replaces the built-in blurring: a function from a PIL image to one of the same size, or
            its name as "module:function".
        student: The student's backbone or "realtime", which takes precedence over `settings`.
        settings: A mapping shaped like the config file, or the path of a config file.
        ignore_mask: An image that is white where every frame is to be ignored, or a directory with
            one such image for each subdirectory or video.
        validation_images: Images that are only scored. The owners receive them too.
        validation_labels: Their masks.
        encoding: The encoding of those masks.
        dry_run: Only write what would be sent to `output_directory`/dry-run.
        device: "auto", "cpu", "cpu-float32", "cuda" or "cuda:N".
    """
    source_files = list_paths(sources)
    validation = _create_validation_set(validation_images, validation_labels, encoding)
    if bool(source_files) == (federation is not None):
        raise UserError(
            f"Give either {format_parameter('sources')} for each owner, or {format_parameter('federation')}."
        )
    if anonymiser and blur is False:
        raise UserError(f"Give either {format_parameter('anonymiser')} or blur=False (--no-blur).")
    is_blurred = bool(anonymiser) or (federation is not None if blur is None else blur)
    if len(purpose) > MAX_PURPOSE_LENGTH:
        raise UserError(
            f"{format_parameter('purpose')} has {len(purpose):,} characters, expected at most "
            f"{MAX_PURPOSE_LENGTH:,}."
        )
    if owners and federation is None:
        raise UserError(f"{format_parameter('owners')}: only with {format_parameter('federation')}.")
    if federation is not None and share_images is not True and not dry_run:
        raise UserError(
            "The owners would see the images, faces and number plates "
            f"{'blurred' if is_blurred else 'included'}.\n"
            "Add --share-images (share_images=True) to agree, "
            "or --dry-run (dry_run=True) to see what would be sent."
        )
    overrides = _read_overrides(settings, student)
    previous = None if previous_run is None else open_finished_run(Path(previous_run))
    class_set = _select_classes(classes, previous)
    if previous:
        overrides = inherit_first_run_overrides(previous, overrides)
        ignore_mask = ignore_mask or previous.target.ignore_mask_path
    remote = None if federation is None else _open_federation(Path(federation))
    selected_device = select_training_device(device)
    request = AdaptRequest(
        Path(images),
        class_set,
        _select_owners(remote, owners) if remote else runner.check_sources(source_files, class_set),
        overrides,
        remote.coordinator_fingerprint if remote else None,
        None if ignore_mask is None else Path(ignore_mask),
        validation,
        purpose.strip().encode(errors="replace").decode(),
        get_anonymiser_name(anonymiser) if is_blurred else None,
        bool(owners),
        previous,
    )

    def check_cost(run: StoredRun) -> None:
        check_cost_estimate(run, selected_device, runner.load_source_models(source_files))

    path = Path(output_directory)
    queued_run = None
    with create_or_resume_run(path, request, selected_device.kind, check_cost) as run:
        if dry_run or "send images" not in run.state.stages:
            anonymise_frames(run, anonymiser, selected_device)
        if dry_run:
            write_dry_run(run.manifest, run.image_sets, run.directory.dry_run)
            image_count = sum(len(image_set.ids) for image_set in run.image_sets)
            recipients = ", ".join(run.manifest.owners)
            logger.info(
                f"Nothing was sent. {run.directory.dry_run} holds the {image_count} images for {recipients}."
            )
        elif run.directory.is_finished:
            logger.info(f"{path} is already finished.")
        elif remote:
            queued_run = submission.submit_run(run, remote, str(device))
        else:
            runner.simulate_federation(run, source_files, selected_device)
    if remote and queued_run:  # outside the lock, so that another call can rejoin the run
        submission.follow_run(queued_run, remote)
    return Run(path.resolve())


@isolate_call
def finetune_model(
    run: StrPath,
    *,
    output_directory: StrPath,
    labels: StrPath | Sequence[StrPath] | None = None,
    encoding: StrPath | None = None,
    source_images: StrPath | None = None,
    source_labels: StrPath | None = None,
    source_encoding: StrPath | None = None,
    student: str | None = None,
    settings: SettingsSource = None,
    validation_images: StrPath | None = None,
    validation_labels: StrPath | None = None,
    device: DeviceName = "auto",
) -> Run:
    """Fine-tune a finished run's student on labels, in a new run. No owner is contacted.

    Args:
        run: The finished run, which is not changed.
        output_directory: The new run directory.
        labels: A directory of masks for some of the run's images, a CVAT export, or a review's answers
            (.jsonl). A list combines answers files with each other, and with one set of masks.
        encoding: The encoding of plain masks in `labels` and `validation_labels`.
        source_images: Labelled images from another domain.
        source_labels: Their masks.
        source_encoding: The encoding of those masks.
        student: A backbone, or "realtime", to distil the fine-tuned model into.
        settings: Merged over the settings that the finished run was given.
        validation_images: A validation set to use instead of the finished run's.
        validation_labels: Its masks.
        device: "auto", "cpu", "cpu-float32", "cuda" or "cuda:N".
    """
    require_all_or_none(
        source_images=source_images, source_labels=source_labels, source_encoding=source_encoding
    )
    source_dataset = None
    if source_images is not None and source_labels is not None and source_encoding is not None:
        source_dataset = create_dataset(source_images, source_labels, source_encoding)
    label_paths = [] if labels is None else list_paths(labels)
    mask_paths = [path for path in label_paths if not is_answers_path(path)]
    if len(mask_paths) > 1:
        raise UserError(
            f"{format_parameter('labels')}: takes one set of masks, and any number of answers files."
        )
    request = FinetuneRequest(
        Path(run),
        _read_overrides(settings, student),
        mask_paths[0] if mask_paths else None,
        None if encoding is None else os.fspath(encoding),
        source_dataset,
        _create_validation_set(validation_images, validation_labels, encoding, has_labels=bool(label_paths)),
        has_student_option=student is not None,
        answers_files=list(filter(is_answers_path, label_paths)),
    )
    selected_device = select_training_device(device)
    path = Path(output_directory)

    def check_cost(run: StoredRun) -> None:
        check_cost_estimate(run, selected_device)

    with create_or_resume_derived_run(path, request, selected_device.kind, check_cost) as derived_run:
        if derived_run.directory.is_finished:
            logger.info(f"{path} is already finished.")
        else:
            run_finetuning(derived_run, selected_device)
    return Run(path.resolve())


def distil_model(
    run: StrPath,
    *,
    student: str,
    output_directory: StrPath,
    settings: SettingsSource = None,
    validation_images: StrPath | None = None,
    validation_labels: StrPath | None = None,
    encoding: StrPath | None = None,
    device: DeviceName = "auto",
) -> Run:
    """Distil a finished run's student into `student`, a backbone or "realtime", in a new run.

    The other arguments are those of `finetune_model`.
    """
    return finetune_model(
        run,
        output_directory=output_directory,
        student=student,
        settings=settings,
        validation_images=validation_images,
        validation_labels=validation_labels,
        encoding=encoding,
        device=device,
    )


def _read_overrides(settings: SettingsSource, student: str | None) -> Overrides:
    return read_overrides(settings, student=None if student is None else {"backbone": student})


def _create_validation_set(
    images: StrPath | None, labels: StrPath | None, encoding: StrPath | None, has_labels: bool = False
) -> LabelledDataset | None:
    """`has_labels` means that `encoding` also applies to training labels."""
    require_all_or_none(validation_images=images, validation_labels=labels)
    if images is None or labels is None:
        if encoding and not has_labels:
            raise UserError(
                f"{format_parameter('encoding')}: only with {format_parameter('labels')} "
                f"or {format_parameter('validation_labels')}."
            )
        return None
    if not encoding:
        raise UserError(
            f"Give the {format_parameter('encoding')} of {format_parameter('validation_labels')}."
        )
    return create_dataset(images, labels, encoding)


def _select_classes(classes: ClassesSource | None, previous: StoredRun | None) -> ClassSet:
    if not previous:
        if classes is None:
            raise UserError(f"Give {format_parameter('classes')}.")
        return resolve_classes(classes)
    if classes is not None and resolve_classes(classes).classes != previous.manifest.classes.classes:
        raise UserError(f"{previous.directory.path}: has other classes, which a run that continues it keeps.")
    return previous.manifest.classes


def _select_owners(federation: Federation, names: str | Sequence[str]) -> dict[str, str]:
    """Return name → fingerprint for `names`, or for the whole roster if there are none."""
    roster = federation.owner_registry.read_fingerprints()
    selected_names = [
        match_choice(normalize("NFC", name), roster)
        for name in ([names] if isinstance(names, str) else names)
    ]
    for name in selected_names:
        if name not in roster:
            raise UserError(
                f"'{name}' is not on the roster ({', '.join(roster)}).{format_suggestion(name, roster)}"
            )
    return {name: fingerprint for name, fingerprint in roster.items() if name in selected_names or not names}


def _open_federation(directory: Path) -> Federation:
    federation = Federation.open(directory)
    if distributed.get_world_size() > 1:
        raise UserError(
            "A federation's student trains under `ucda federation up`, which torchrun does not start. "
            "Run this without torchrun; `adapt --from` can then use it."
        )
    if not federation.owner_registry.read_fingerprints():
        raise UserError(f"{directory}: its roster is empty. Add owners with `ucda federation add`.")
    return federation
