"""A small finished run whose frames have masks, with hostile names and any number of owners."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import ucda
from tests.support.constants import QUICK_SETTINGS
from tests.support.files import write_toml
from ucda.common.data.classes import ClassSet
from ucda.common.models.serialisation import save_model
from ucda.common.models.student import Architecture
from ucda.demo.synthetic_scenes import generate_street_scene

HTML_INJECTION = "<img src=x onerror=\"document.title='run'\">"


@dataclass(frozen=True)
class LabelledPilot:
    directory: Path
    classes: ClassSet

    @property
    def source_files(self):
        return sorted((self.directory / "sources").glob("*.toml"))

    @property
    def labels(self):
        return self.directory / "labels"

    @property
    def encoding(self):
        return self.directory / "classes.toml"

    @property
    def evaluation_options(self):
        images = self.directory / "images"
        return {"images": images, "labels": self.labels, "encoding": self.encoding, "classes": self.encoding}

    def run_adaptation(self, run_name, settings=QUICK_SETTINGS, **options):
        return ucda.run_adaptation(
            self.directory / "images",
            classes=self.classes,
            sources=self.source_files,
            output_directory=self.directory / run_name,
            settings=settings,
            **options,
        )


def create_labelled_pilot(directory, class_names, owner_names, step_count=5):
    """The sources train briefly on one frame. The frames are in the subdirectories day and night."""
    classes = ClassSet(classes=class_names)
    for index in range(6):
        image, mask = generate_street_scene("daylight", np.random.default_rng(index))
        for kind, content in {"images": image, "labels": Image.fromarray(mask % len(classes))}.items():
            subdirectory = directory / kind / ("day", "night")[index % 2]
            subdirectory.mkdir(parents=True, exist_ok=True)
            content.save(subdirectory / f"{HTML_INJECTION}{index}.png")
    architecture = Architecture(backbone="test_resnet", pretrained=False, width=8)
    for seed, name in enumerate(owner_names):
        model = architecture.create_model(classes, range(len(classes)), None, seed)
        optimiser = torch.optim.Adam(model.parameters(), 0.01)
        for _ in range(step_count):
            optimiser.zero_grad()
            logits = model(torch.from_numpy(np.array(image)).permute(2, 0, 1)[None])
            torch.nn.functional.cross_entropy(
                logits, torch.from_numpy(mask % len(classes))[None].long()
            ).backward()
            optimiser.step()
        save_model(model, architecture, directory / "sources" / name)
        write_toml(
            directory / "sources" / f"{name}.toml",
            {"name": name, "model": {"loader": "ucda", "weights": name}},
        )
    write_toml(directory / "classes.toml", classes.model_dump(exclude_none=True))
    return LabelledPilot(directory, classes)
