"""The settings of a run. The defaults here are the paper's; recipe.py supplies the remaining values."""

from typing import Literal

from pydantic import Field

from ucda.common.config import Config
from ucda.common.models.device import DeviceClass
from ucda.common.models.student import Architecture
from ucda.common.training.objective import LossWeights
from ucda.common.training.trainer import TrainingConfig
from ucda.server.method.settings import FusionSettings, GuideSettings, LabelSettings


class StudentSettings(Architecture):
    enabled: bool = True
    """Whether to distil a student. If false, the run ends with the refined teachers."""


class TeacherSettings(Config):
    """The student that a first run trains before a real-time one, to label the images for it."""

    student: StudentSettings
    distil: TrainingConfig
    balance: float = Field(ge=0, le=1)


class OwnerSettings(Config):
    """The quorum and the timeouts for owners. They may be changed when a run is resumed."""

    minimum: int | None = Field(None, ge=1)
    """Minimum number of owners that the run needs to continue. The default is more than half of a
    federation's owners or, in a local run, every owner whose replies are valid."""
    away_seconds: float = Field(600, gt=0, le=10**7)
    """Timeout, in seconds, for an owner that is disconnected, paused, undecided, or out of disk space."""
    reply_seconds: float = Field(3600, gt=0, le=10**7)
    """Timeout, in seconds, for a connected owner's reply to one request."""


class Settings(Config):
    recipe: Literal["default", "paper"] = "default"
    """Name of the set of default values: the default recipe or the paper's."""
    budget: DeviceClass
    """Device class for which the default step counts and sizes are chosen."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Random seed for all training."""
    size: int = Field(1024, ge=16, le=4096)
    """Maximum length, in pixels, of an image's longer side. Larger images are downscaled."""
    fps: float = Field(1, gt=0, le=1000)
    """Number of frames sampled per second of video."""
    near_duplicate: int = Field(6, ge=0, le=255)
    """Near-duplicate threshold, in 8-bit intensity levels. A frame is not sent if none of its patches
    differs by this much from the last frame sent."""
    max_images: int = Field(3000, ge=1)
    """Maximum number of frames sent to owners. If there are more, a diverse subset is sent."""
    student_images: int = Field(0, ge=0)
    """Size up to which the student's training set is extended with spare (unsent) frames. A model fitted
    to the sent frames pseudo-labels them."""
    disk_gb: float = Field(50, gt=0, le=10**9)
    """Disk limit in GB. A run whose estimated disk usage exceeds it is rejected."""
    rounds: int = Field(1, ge=0, le=100)
    """Number of refinement rounds at the owners; 0 distils the unrefined sources."""
    checkpoint_steps: int = Field(ge=1)
    """Number of training steps between checkpoints, and in one Refine request."""
    report_frames: bool = True
    """Whether report.html includes camera frames."""
    owners: OwnerSettings = OwnerSettings()
    fusion: FusionSettings = FusionSettings()
    guide: GuideSettings
    loss: LossWeights = LossWeights()
    balance: float = Field(0, ge=0, le=1)
    """Class-balancing exponent: a class's loss weight is its pseudo-label frequency to the power -balance."""
    rare_class_sampling: float = Field(0, ge=0, le=1)
    """Fraction of the student's training crops that contain a cell of a uniformly drawn class."""
    feature_dropout: float = Field(0, ge=0, lt=1)
    """Channel dropout probability of a first run's student on cached features, which keeps it from learning
    the pseudo-labels' noise. Like `guide.strength`, it falls with the stability of the most stable owner."""
    critical_classes: tuple[str, ...] | None = None
    """Classes whose regression prevents the quality check from passing. The default is person, rider,
    traffic light and traffic sign, where the class set has them."""
    student: StudentSettings = StudentSettings()
    refine: TrainingConfig
    """Training configuration of each owner for one refinement round."""
    distil: TrainingConfig
    """Training configuration of the student's distillation."""
    teacher: TeacherSettings | None = Field(None, exclude_if=lambda teacher: teacher is None)
    labels: LabelSettings
    tune: TrainingConfig
    """Training configuration for ground-truth labels. `batch_size` applies to each of the four branches."""
