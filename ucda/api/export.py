"""Exporting a student to ONNX."""

import re
from math import ceil
from pathlib import Path

from ucda.api.arguments import DeviceName, StrPath, format_parameter, isolate_call
from ucda.api.predictor import Predictor, find_model_directory
from ucda.common.data.grid import Size
from ucda.common.data.image_files import find_frames
from ucda.common.data.images import MAX_PIXELS, MIN_SIDE, find_white_level, read_image
from ucda.common.errors import UserError
from ucda.common.models.device import select_device
from ucda.common.models.provenance import BackboneRecord, Provenance
from ucda.common.models.segmenter import Segmenter
from ucda.common.models.serialisation import load_model, read_architecture
from ucda.common.progress import logger
from ucda.server.run.directory import RunDirectory
from ucda.server.run.manifest import Manifest
from ucda.server.run.provenance import build_provenance
from ucda.server.run.stored_run import StoredRun
from ucda.server.run.summary_schema import Summary
from ucda.server.serving.export import ExportOptions, ExportReport, export_onnx

_MAX_FRAMES = 32


@isolate_call
def export_model(
    model: StrPath | Predictor,
    output_file: StrPath,
    *,
    shape: str | tuple[int, int] | None = None,
    float16: bool = False,
    int8: bool = False,
    confidence: bool = False,
    images: StrPath | None = None,
    device: DeviceName = "cpu",
) -> ExportReport:
    """Write a student as an ONNX file with its preprocessing and provenance inside, after a parity check.

    Args:
        model: A finished run or a model directory, or a model that was loaded from one.
        output_file: A new file that ends in .onnx.
        shape: The only image size that the graph takes, as (height, width) or "HxW". By default it takes any.
        float16: Store and run the network in float16.
        int8: Quantise every layer that can be without changing the predictions much.
        confidence: Add a second output, with the probability of each pixel's class.
        images: A directory of frames to check and calibrate on. By default the run's are used.
        device: Where ONNX Runtime runs the export for the check. The reference is PyTorch on the CPU.
    """
    if float16 and int8:
        raise UserError(f"Give either {format_parameter('float16')} or {format_parameter('int8')}, not both.")
    options = ExportOptions(
        "int8" if int8 else "float16" if float16 else "float32", _parse_shape(shape), confidence
    )
    path = model.path if isinstance(model, Predictor) else Path(model)
    output_path = Path(output_file)
    model_directory = find_model_directory(path)
    if output_path.suffix.lower() != ".onnx" or output_path.exists():
        problem = "exists" if output_path.exists() else "does not end in .onnx"
        raise UserError(f"{output_path}: {problem}. Give another {format_parameter('output_file')}.")
    run_directory = RunDirectory(path)
    if images is not None:
        frame_paths = [Path(images, name) for name in find_frames(Path(images))]
    elif run_directory.manifest_file.exists():
        frame_paths = list(map(run_directory.target.images.get_path, Manifest.load(run_directory).sent_ids))
    else:
        raise UserError(
            f"{path}: is not a run, and has no frames to check the export on. "
            f"Give {format_parameter('images')}."
        )
    white_level = None if images is None else find_white_level(frame_paths)
    frames = [
        read_image(frame, white_level) for frame in frame_paths[:: ceil(len(frame_paths) / _MAX_FRAMES)]
    ]
    if options.shape and (options.shape[0] - options.shape[1]) * (frames[0].height - frames[0].width) < 0:
        logger.warning(
            f"The shape is {options.shape[0]} high and {options.shape[1]} wide, but the frames are "
            f"{frames[0].height} high and {frames[0].width} wide. --shape takes the height first."
        )
    student = load_model(model_directory)
    provenance = _read_provenance(path, model_directory, student)
    return export_onnx(student, provenance, frames, output_path, options, select_device(device).torch_device)


def _parse_shape(shape: object) -> Size | None:
    if shape is None:
        return None
    text = "x".join(map(str, shape)) if isinstance(shape, tuple | list) else str(shape)
    if match := re.fullmatch(r"\s*(\d{1,9})\s*[xX×]\s*(\d{1,9})\s*", text):
        height, width = map(int, match.groups())
        if min(height, width) >= MIN_SIDE and height * width <= MAX_PIXELS:
            return height, width
    raise UserError(
        f"{format_parameter('shape')} is {shape!r}, expected a height and a width such as 512x1024, "
        f"each at least {MIN_SIDE}, with at most {MAX_PIXELS:,} pixels."
    )


def _read_provenance(path: Path, model_directory: Path, student: Segmenter) -> Provenance:
    """A model that was saved without a record gets one from its run, or else from its own config."""
    if provenance := Provenance.load(model_directory):
        return provenance
    run_directory = RunDirectory(path)
    if run_directory.is_finished:
        return build_provenance(StoredRun.open(path), Summary.load(run_directory.summary_file))
    return Provenance.describe_model(
        student, [BackboneRecord(name=read_architecture(model_directory).backbone)]
    )
