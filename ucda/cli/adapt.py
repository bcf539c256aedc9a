"""`ucda adapt`, `ucda select` and `ucda clean`."""

from pathlib import Path
from typing import Annotated, Any

from rich.filesize import decimal
from typer import Argument, Option

import ucda
from ucda.cli.options import (
    ARCHITECTURE_HELP,
    CLASSES_HELP,
    ENCODING_HELP,
    IGNORE_MASK_HELP,
    ConfigOption,
    DeviceOption,
    SeedOption,
    SizeOption,
)
from ucda.cli.output import print_summary
from ucda.common.errors import UserError
from ucda.common.progress import logger


def _declare_first_run_option(name: str, metavar: str | None, help_text: str) -> Any:
    return Option(name, metavar=metavar, rich_help_panel="A first run", help=help_text)


def _declare_derived_run_option(name: str, metavar: str, help_text: str) -> Any:
    return Option(name, metavar=metavar, rich_help_panel="A run derived from a finished one", help=help_text)


def run_adaptation(
    output_directory: Annotated[
        Path, Option("--out", metavar="RUN", help="The run directory. The same command again resumes.")
    ],
    images: Annotated[
        Path | None,
        _declare_first_run_option(
            "--images", "DIR", "The unlabelled target images and videos, or one video."
        ),
    ] = None,
    classes: Annotated[str | None, _declare_first_run_option("--classes", "NAME|FILE", CLASSES_HELP)] = None,
    sources: Annotated[
        list[Path] | None,
        _declare_first_run_option("--source", "FILE", "An owner in this process. Repeat for each."),
    ] = None,
    federation: Annotated[
        Path | None,
        _declare_first_run_option("--federation", "DIR", "Remote owners: all on this federation's roster."),
    ] = None,
    share_images: Annotated[
        bool, _declare_first_run_option("--share-images", None, "Agree that those owners get the images.")
    ] = False,
    owners: Annotated[
        list[str] | None,
        _declare_first_run_option("--owner", "NAME", "Only this one of the roster. Repeat for each."),
    ] = None,
    purpose: Annotated[
        str | None, _declare_first_run_option("--purpose", "TEXT", "What the run is for. Owners see it.")
    ] = None,
    blur: Annotated[
        bool | None,
        _declare_first_run_option(
            "--blur/--no-blur", None, "Blur faces and plates for the owners; on in a federation."
        ),
    ] = None,
    anonymiser: Annotated[
        str | None,
        _declare_first_run_option("--anonymiser", "MODULE:FUNCTION", "Your own function to blur them."),
    ] = None,
    dry_run: Annotated[
        bool, _declare_first_run_option("--dry-run", None, "Only write out what would be sent, and to whom.")
    ] = False,
    recipe: Annotated[
        str | None, _declare_first_run_option("--recipe", "default|paper", "The set of defaults.")
    ] = None,
    fps: Annotated[
        float | None,
        _declare_first_run_option("--fps", "N", "Frames to take from each second of a video; 1 by default."),
    ] = None,
    max_images: Annotated[
        int | None,
        _declare_first_run_option(
            "--max-images", "N", "Owners get a diverse subset of at most N frames; 3,000 by default."
        ),
    ] = None,
    ignore_mask: Annotated[
        Path | None, _declare_first_run_option("--ignore-mask", "PNG|DIR", IGNORE_MASK_HELP)
    ] = None,
    parent: Annotated[
        Path | None,
        _declare_derived_run_option(
            "--from", "RUN", "The finished run, which is not changed. Takes new --images too."
        ),
    ] = None,
    labels: Annotated[
        list[Path] | None,
        _declare_derived_run_option(
            "--labels", "PATH", "A few masks, a CVAT export, or a review's answers. Repeat to combine them."
        ),
    ] = None,
    source_images: Annotated[
        Path | None,
        _declare_derived_run_option("--source-images", "DIR", "Your labelled images from another domain."),
    ] = None,
    source_labels: Annotated[
        Path | None, _declare_derived_run_option("--source-labels", "DIR", "Their masks.")
    ] = None,
    source_encoding: Annotated[
        str | None, _declare_derived_run_option("--source-encoding", "NAME", "Those masks' encoding.")
    ] = None,
    validation_images: Annotated[
        Path | None,
        Option("--val-images", metavar="DIR", help="Images that are only scored. Owners see them too."),
    ] = None,
    validation_labels: Annotated[
        Path | None, Option("--val-labels", metavar="DIR", help="Their masks.")
    ] = None,
    encoding: Annotated[str | None, Option("--encoding", metavar="NAME", help=ENCODING_HELP)] = None,
    student: Annotated[
        str | None,
        Option(
            "--student",
            metavar="NAME",
            help=f"{ARCHITECTURE_HELP} Or realtime, for a vehicle.",
            show_default="DINOv2-S",
        ),
    ] = None,
    critical_classes: Annotated[
        list[str] | None,
        Option(
            "--critical-class",
            metavar="NAME",
            help="A class whose regression must not pass the quality check. Repeat for each.",
            show_default="person, rider, traffic light, traffic sign",
        ),
    ] = None,
    seed: SeedOption = None,
    size: SizeOption = None,
    config: ConfigOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Refine the sources on the target images and distil them into one model, or continue from such a run."""
    from ucda.server.run.overrides import read_overrides

    shared_arguments: dict[str, Any] = {
        "output_directory": output_directory,
        "student": student,
        "settings": read_overrides(
            config,
            recipe=recipe,
            seed=seed,
            size=size,
            fps=fps,
            max_images=max_images,
            critical_classes=critical_classes or None,
        ),
        "validation_images": validation_images,
        "validation_labels": validation_labels,
        "encoding": encoding,
        "device": device,
    }
    derived_run_arguments: dict[str, Any] = {
        "labels": labels,
        "source_images": source_images,
        "source_labels": source_labels,
        "source_encoding": source_encoding,
    }
    if parent and not images:
        _refuse_options(
            "with --from, only together with new --images.",
            classes=classes,
            source=sources,
            federation=federation,
            owner=owners,
            purpose=purpose,
            anonymiser=anonymiser,
            dry_run=dry_run,
            ignore_mask=ignore_mask,
        )
        run = ucda.finetune_model(parent, **derived_run_arguments, **shared_arguments)
    else:
        _refuse_options(
            "only with --from and without --images. Finish a run without labels first.",
            **derived_run_arguments,
        )
        if not (images and (classes or parent)):
            raise UserError("Give --images and --classes, or --from a finished run.")
        run = ucda.run_adaptation(
            images,
            classes=classes,
            previous_run=parent,
            sources=sources or (),
            federation=federation,
            share_images=share_images,
            owners=owners or (),
            purpose=purpose or "",
            blur=blur,
            anonymiser=anonymiser,
            ignore_mask=ignore_mask,
            dry_run=dry_run,
            **shared_arguments,
        )
    if not dry_run:
        print_summary(output_directory, run.summary)


def _refuse_options(reason: str, **options: object) -> None:
    """Refuse the options that belong to the other of the two API functions behind `adapt`."""
    if names := [f"--{name.replace('_', '-')}" for name, value in options.items() if value]:
        raise UserError(f"{' and '.join(names)}: {reason}")


def select_images(
    run: Annotated[Path, Argument(metavar="RUN", help="A finished run.")],
    budget: Annotated[int, Option("--budget", metavar="N", help="How many more images to label.")],
    output_directory: Annotated[Path, Option("--out", metavar="DIR", help="A new directory.")],
    labels: Annotated[
        Path | None,
        Option("--labels", metavar="DIR", help="Masks or a CVAT export. Their images count as labelled."),
    ] = None,
    method: Annotated[
        str,
        Option("--method", metavar="NAME", help="coverage, rdkc (TC-ADA's), k-centre, entropy or random."),
    ] = "coverage",
    seed: Annotated[int, Option("--seed", metavar="N", help="For --method random.")] = 0,
    device: DeviceOption = "auto",
) -> None:
    """Select the images that are most worth labelling, and write them out for CVAT."""
    ucda.select_images(
        run,
        budget=budget,
        output_directory=output_directory,
        labels=labels,
        method=method,
        seed=seed,
        device=device,
    )
    logger.info(
        f"Selected {budget}. See {output_directory / 'contact-sheet.jpg'}; "
        f"{output_directory / 'cvat'} holds the files for CVAT."
    )


def delete_features(runs: Annotated[list[Path], Argument(metavar="RUN...", help="Finished runs.")]) -> None:
    """Delete the runs' feature caches, which only make review, select and adapt --from faster."""
    logger.info(f"Freed {decimal(sum(map(ucda.delete_features, runs)))}.")
