"""The options and help texts that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

CLASSES_HELP = "A class set (cityscapes19, cityscapes16, cityscapes13, camvid11) or a class file."
ENCODING_HELP = (
    "What the masks' values mean: a data set (cityscapes, gta5, bdd100k, camvid, ...) or a class file."
)
IGNORE_MASK_HELP = (
    "White where frames are ignored, such as a bonnet: a PNG, or a directory with one a camera."
)
MODEL_HELP = "A run directory, a source file or an exported model."
DEVICE_HELP = "Where models run: auto, cpu, cpu-float32, cuda or cuda:N."
ARCHITECTURE_HELP = "A timm backbone, deeplabv2-resnet101, or segformer-b0 to segformer-b5."

ClassesOption = Annotated[str, Option("--classes", metavar="NAME|FILE", help=CLASSES_HELP)]
EncodingOption = Annotated[str, Option("--encoding", metavar="NAME", help=ENCODING_HELP)]
IgnoreMaskOption = Annotated[Path | None, Option("--ignore-mask", metavar="PNG|DIR", help=IGNORE_MASK_HELP)]
WindowOption = Annotated[
    int | None,
    Option(
        "--window",
        metavar="N",
        help="Predict in sliding windows with this side, of at least 64 pixels.",
        show_default="only huge frames",
    ),
]
SeedOption = Annotated[
    int | None, Option("--seed", metavar="N", help="Seeds all training.", show_default="0")
]
SizeOption = Annotated[
    int | None,
    Option(
        "--size",
        metavar="N",
        help="The longest side of the working size, 16-4096.",
        show_default="2048 for adapt, 1024 for train and the paper recipe",
    ),
]
ConfigOption = Annotated[
    Path | None, Option("--config", metavar="FILE", help="Settings in TOML. Options take precedence.")
]
DeviceOption = Annotated[str, Option("--device", metavar="NAME", help=DEVICE_HELP)]
