"""The source file, which holds an owner's configuration, and the model that it describes."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any
from unicodedata import normalize

from pydantic import BeforeValidator, Field, field_validator

from ucda.clients.loaders import ModelSpec, load_segmenter
from ucda.clients.policy import Policy
from ucda.common.atomic_io import write_bytes, write_toml
from ucda.common.config import Config, TypedPath
from ucda.common.data.class_map import ClassMap
from ucda.common.data.classes import ClassSet, list_catalog, normalise_name
from ucda.common.errors import UserError, format_suggestion, prefix_errors
from ucda.common.models.checkpoints import iterate_tensor_bytes, save_weights
from ucda.common.models.segmenter import Preprocessing, Segmenter
from ucda.common.models.serialisation import CONFIG_FILE, WEIGHTS_FILE
from ucda.common.protocol.messages import MAX_LICENCE_LENGTH, OWNER_NAME, OWNER_NAME_RULE

SOURCE_FILE = "source.toml"

ClassNames = Annotated[
    list[str],
    Field(min_length=1),
    BeforeValidator(lambda names: [names] if isinstance(names, str) else names),
]


class PrivateData(Config):
    """The owner's labelled data, on which its scorecard compares the model with a refined copy."""

    images: TypedPath
    labels: TypedPath
    encoding: TypedPath
    classes: TypedPath | None = None
    """The classes to score, if they are not the model's own."""


class SourceFile(Config):
    name: str
    """The name that identifies this owner to the coordinator."""
    licence: str | None = Field(None, max_length=MAX_LICENCE_LENGTH)
    """The licence of the model. The coordinator records it in each student that learns from this owner."""
    model: ModelSpec
    preprocessing: Preprocessing = Preprocessing()
    class_map: dict[str, ClassNames] = Field(default_factory=dict)
    """Maps a class of the model to one target class, several target classes, or "ignore"."""
    policy: Policy = Policy()
    scorecard: PrivateData | None = None

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        name = normalize("NFC", name.strip())
        if not OWNER_NAME.fullmatch(name):
            raise ValueError(OWNER_NAME_RULE)
        return name

    @property
    def refines(self) -> bool:
        return self.policy.refine and self.model.loader != "onnx"


@dataclass(frozen=True)
class Source:
    """A parsed source file and its path, against which the relative paths in it are resolved."""

    path: Path
    config: SourceFile

    @classmethod
    def read(cls, path: Path) -> "Source":
        return cls(path, SourceFile.read(path))

    @property
    def weights_path(self) -> Path:
        return self.path.parent / self.config.model.weights

    def load_model(self) -> Segmenter:
        """Load a new instance of the model, in evaluation mode."""
        with prefix_errors(self.path):
            return load_segmenter(self.config.model, self.config.preprocessing, self.path.parent).eval()

    def match_classes(self, model: Segmenter, target_classes: ClassSet) -> ClassMap:
        """Map the classes of `model` to `target_classes`, applying the source file's `class_map`."""
        class_names = model.classes.classes
        for name in self.config.class_map:
            if normalise_name(name) not in map(normalise_name, class_names):
                suggestion = format_suggestion(name, class_names)
                raise UserError(
                    f"{self.path}: class_map names '{name}', which is not a class of the model.{suggestion}"
                )
        with prefix_errors(self.path):
            return model.match_classes(target_classes, self.config.class_map)

    def compute_digest(self, model: Segmenter) -> str:
        """Return a digest of everything that affects the model's predictions, excluding file paths."""
        digest = hashlib.sha256()
        excluded_fields: dict[str, Any] = {
            "model": {"weights", "classes", "code"},
            "policy": True,
            "licence": True,
            "scorecard": True,
        }
        if self.config.model.loader == "smp":  # `code_digest` has those that differ from smp's defaults
            excluded_fields["model"] |= {"output_stride", "atrous_rates"}
        settings = self.config.model_dump_json(exclude=excluded_fields, exclude_defaults=True)
        digest.update(f"{settings}{model.classes.classes}{model.classes.merges}".encode())
        for tensor_bytes in iterate_tensor_bytes(model):
            digest.update(tensor_bytes)
        configuration = f"{model.preprocessing.model_dump_json(exclude_defaults=True)}{model.net.code_digest}"
        return f"{digest.hexdigest()[:16]}-{hashlib.sha256(configuration.encode()).hexdigest()[:16]}"

    def save_model_copy(self, model: Segmenter, output_directory: Path, height: int | None = None) -> None:
        """Save `model` in its native format, with a source file that rescales frames to `height`."""
        output_directory.mkdir(parents=True, exist_ok=True)
        source_table = self.config.model_dump(mode="json", exclude_unset=True, exclude={"scorecard"})
        weights_name = model.net.save_native(output_directory)
        if not weights_name:
            weights_name = WEIGHTS_FILE
            save_weights(model.net.native, output_directory / weights_name)
            if self.config.model.weights and (self.weights_path / CONFIG_FILE).is_file():
                write_bytes(output_directory / CONFIG_FILE, (self.weights_path / CONFIG_FILE).read_bytes())
                weights_name = "."
        source_table["model"]["weights"] = weights_name
        source_table["model"].pop("prefix", None)
        if self.config.model.function:
            source_table["model"]["code"] = str((self.path.parent / self.config.model.code).resolve())
        if height:
            source_table.setdefault("preprocessing", {})["height"] = min(4096, max(16, height))
        classes = self.config.model.classes
        if isinstance(classes, str) and classes not in list_catalog("classes"):
            write_bytes(output_directory / "classes.toml", (self.path.parent / classes).read_bytes())
            source_table["model"]["classes"] = "classes.toml"
        write_toml(output_directory / SOURCE_FILE, source_table)
