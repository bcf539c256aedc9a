"""The commands that train or use one model: `train`, `evaluate`, `predict`, `export` and `serve`."""

import json
import os
import signal
import threading
from dataclasses import fields
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import ucda
from ucda.cli.options import (
    ARCHITECTURE_HELP,
    CLASSES_HELP,
    MODEL_HELP,
    ClassesOption,
    ConfigOption,
    DeviceOption,
    EncodingOption,
    IgnoreMaskOption,
    SeedOption,
    SizeOption,
    WindowOption,
)
from ucda.cli.output import print_export_report, print_scores
from ucda.cli.stdout import divert_stdout
from ucda.common.progress import logger

# 1 is an error in the input, and 2 an error in the options.
_SHORTFALL_EXIT_CODE = 3


def train_source_model(
    images: Annotated[
        list[Path], Option("--images", metavar="DIR", help="Labelled images. Repeat for more directories.")
    ],
    labels: Annotated[
        list[Path], Option("--labels", metavar="DIR", help="Their masks, once for each --images.")
    ],
    encoding: EncodingOption,
    classes: ClassesOption,
    output_directory: Annotated[
        Path, Option("--out", metavar="DIR", help="Gets source.toml. The same command again resumes.")
    ],
    model: Annotated[
        str | None, Option("--model", metavar="NAME", help=ARCHITECTURE_HELP, show_default="resnet18")
    ] = None,
    seed: SeedOption = None,
    size: SizeOption = None,
    config: ConfigOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Train a source model on labelled images."""
    from ucda.server.run.overrides import read_overrides

    source_file = ucda.train_source_model(
        images,
        labels,
        encoding=encoding,
        classes=classes,
        output_directory=output_directory,
        model=model,
        settings=read_overrides(config, seed=seed, size=size),
        device=device,
    )
    logger.info(f"Wrote {source_file}.")


def _encode_score(score: "ucda.Score") -> str:
    """`scale` and `shortfalls` appear only where they apply."""
    values = {
        field.name: getattr(score, field.name)
        for field in fields(score)
        if getattr(score, field.name) != field.default
    }
    return json.dumps(values)


def evaluate_models(
    models: Annotated[
        list[Path], Argument(metavar="MODEL...", help="Run directories, source files or exported models.")
    ],
    images: Annotated[Path, Option("--images", metavar="DIR", help="The images to score on.")],
    labels: Annotated[Path, Option("--labels", metavar="DIR", help="Their masks, under the same names.")],
    encoding: EncodingOption,
    classes: ClassesOption,
    as_json: Annotated[bool, Option("--json", help="Print one JSON line for each model.")] = False,
    requirements: Annotated[
        list[str] | None,
        Option(
            "--require",
            metavar="NAME=IOU",
            help="Exit with 3 if a model scores less: miou=60, or person=50. Repeat for each.",
        ),
    ] = None,
    report_file: Annotated[
        Path | None, Option("--report", metavar="FILE.html", help="Write a page that compares the models.")
    ] = None,
    scale: Annotated[
        float | None,
        Option(
            "--scale",
            metavar="X",
            help="Rescale the frames for each source file or, if there is none, for each model.",
            show_default="what a run among the models selected, or 1",
        ),
    ] = None,
    ignore_mask: IgnoreMaskOption = None,
    window: WindowOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Score models against ground-truth masks: IoU for each class, and its mean."""
    with divert_stdout():  # a `python` source may print
        scores = ucda.evaluate_models(
            models,
            images=images,
            labels=labels,
            encoding=encoding,
            classes=classes,
            ignore_mask=ignore_mask,
            window=window,
            scale=scale,
            requirements=requirements or (),
            report_file=report_file,
            device=device,
        )
    if as_json:
        print("\n".join(map(_encode_score, scores)))
    else:
        print_scores(scores)
    if report_file:
        logger.info(f"Report: {report_file}")
    if shortfalls := [shortfall for score in scores for shortfall in score.shortfalls]:
        logger.error("\n".join(shortfalls))
        raise Exit(_SHORTFALL_EXIT_CODE)


def predict_files(
    model: Annotated[Path, Argument(help=MODEL_HELP)],
    input_path: Annotated[Path, Argument(metavar="INPUT", help="An image, a directory or a video.")],
    output_directory: Annotated[Path, Option("--out", metavar="DIR", help="Gets masks/ and overlays/.")],
    classes: Annotated[
        str | None,
        Option("--classes", metavar="NAME|FILE", help=CLASSES_HELP, show_default="the model's own"),
    ] = None,
    ignore_mask: IgnoreMaskOption = None,
    window: WindowOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Write a class-id mask and a colour overlay for each image, or an overlay video."""
    file_count = ucda.predict_files(
        model,
        input_path,
        output_directory=output_directory,
        classes=classes or None,
        ignore_mask=ignore_mask,
        window=window,
        device=device,
    )
    logger.info(f"Wrote {file_count} to {output_directory}.")


def export_model(
    run: Annotated[Path, Argument(metavar="RUN", help="A finished run, or a model directory.")],
    output_file: Annotated[Path, Option("--out", metavar="FILE.onnx", help="A new file.")],
    shape: Annotated[
        str | None,
        Option("--shape", metavar="HxW", help="A static graph for this size.", show_default="any size"),
    ] = None,
    float16: Annotated[bool, Option("--float16", help="Halve its size.")] = False,
    int8: Annotated[bool, Option("--int8", help="Quantise it, and report the loss of agreement.")] = False,
    confidence: Annotated[bool, Option("--confidence", help="Also output each label's probability.")] = False,
    images: Annotated[
        Path | None,
        Option("--images", metavar="DIR", help="Frames to check and calibrate on.", show_default="the run's"),
    ] = None,
    device: DeviceOption = "cpu",
) -> None:
    """Write the model as ONNX, with its preprocessing, class names and provenance inside."""
    report = ucda.export_model(
        run,
        output_file,
        shape=shape,
        float16=float16,
        int8=int8,
        confidence=confidence,
        images=images,
        device=device,
    )
    print_export_report(report)
    logger.info(f"Wrote {output_file}.")


def serve_model(
    model: Annotated[Path, Argument(help=MODEL_HELP)],
    listen: Annotated[
        str, Option("--listen", metavar="HOST:PORT", help="Any address but loopback needs TLS and a token.")
    ] = "127.0.0.1:50051",
    certificate: Annotated[
        Path | None, Option("--certificate", metavar="FILE", help="The TLS certificate, in PEM.")
    ] = None,
    key: Annotated[Path | None, Option("--key", metavar="FILE", help="Its private key.")] = None,
    token_file: Annotated[
        Path | None, Option("--token-file", metavar="FILE", help="The token that callers must send.")
    ] = None,
    batch_size: Annotated[int, Option("--batch", metavar="N", help="The maximum batch size.")] = 8,
    queue_size: Annotated[
        int, Option("--queue", metavar="N", help="The maximum number of concurrent requests.")
    ] = 32,
    max_pixels: Annotated[
        int, Option("--max-pixels", metavar="N", help="The maximum size of an image.")
    ] = 9_000_000,
    max_megabytes: Annotated[
        int, Option("--max-megabytes", metavar="N", help="The maximum size of a request.")
    ] = 16,
    device: DeviceOption = "auto",
) -> None:
    """Host a model over gRPC, until Ctrl-C or SIGTERM."""
    server = ucda.start_server(
        model,
        listen=listen,
        certificate=certificate,
        key=key,
        token_file=token_file,
        batch_size=batch_size,
        queue_size=queue_size,
        max_pixels=max_pixels,
        max_megabytes=max_megabytes,
        device=device,
    )
    stop_requested = threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stop_requested.set())
    logger.info(f"Serving {model} on {listen}{' with TLS' if certificate else ''}.")
    stop_requested.wait()
    if not server.stop():
        logger.warning("Stopped in the middle of a batch, after the grace period.")
        os._exit(0)  # a normal exit would wait for the model's thread
    logger.info("Stopped.")
