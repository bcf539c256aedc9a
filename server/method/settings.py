"""The settings groups of the method: fusion, guide and labels."""

from typing import Annotated, Literal

from pydantic import Field

from ucda.common.config import Config
from ucda.common.models.segmenter import IDENTITY_VIEW, MAX_VIEWS, Scale, View
from ucda.common.models.student import Architecture
from ucda.server.method.fusion import FusionRule

DEFAULT_VIT = "vit_small_patch14_dinov2.lvd142m"


class FusionSettings(Config):
    rule: FusionRule = "cosine"
    """Rule that fuses the owners' predictions into pseudo-labels (the paper's Table VI)."""
    prototypes: Literal["own", "consensus"] = "own"
    """Cells from which the prototypes are computed: all of each owner's predictions (`own`, Eq. 1), or
    only the cells where all owners confidently agree (`consensus`)."""
    threshold: float = Field(0.8, ge=0, le=1)
    """Confidence threshold τ that separates confident from uncertain cells (Eq. 5)."""
    views: tuple[View, ...] = Field((IDENTITY_VIEW,), min_length=1, max_length=MAX_VIEWS)
    """Test-time augmentations (scales and flips) over which each owner averages its prediction."""
    augment_refined: bool = True
    """Whether a refined owner also averages over `views`. If false, it predicts only the first view."""
    logit_step: float = Field(0.1, gt=0, le=1)
    """The codec's quantisation step, as a fraction of the logits' standard deviation across classes."""
    normalise: bool = False
    """Whether owners centre and rescale their logits before sending them."""
    scales: tuple[Scale, ...] = Field((), max_length=12)
    """Candidate input scales for each owner, besides the frames' native scale. The guide selects one."""
    screen: bool = False
    """Whether to exclude owners that contradict the others, and
    to discard a round whose pseudo-labels collapse."""
    memory: float = Field(0, ge=0, lt=1)
    """Interpolation weight of the previous round's pseudo-labels against the refined owners' fused output."""
    trust: float = Field(6, ge=0)
    """Exponent applied to an owner's relative fit to the guide to give its weight in the `blend` rule."""


class GuideSettings(Config):
    """The guide: a frozen foundation model whose features score the owners and denoise the pseudo-labels."""

    enabled: bool = False
    """Whether to use a guide."""
    backbone: str = DEFAULT_VIT
    """Name of the guide's timm model, which must be a plain (non-hierarchical) ViT."""
    pretrained: bool = True
    """Whether to load the backbone's pretrained weights from the hub."""
    weights: str | None = None
    """Path of a local checkpoint to load instead of the hub's weights."""
    longest_side: int = Field(ge=16)
    """Maximum length, in pixels, of a frame's longer side as input to the guide and to a frozen student."""
    tiles: int = Field(1, ge=1, le=32)
    """Number of tiles along each side of a frame, in which the guide computes its features."""
    passes: int = Field(3, ge=0, le=20)
    """Number of pseudo-label denoising passes; 0 disables denoising."""
    strength: float = Field(0.3, ge=0)
    """Maximum weight of the guide's logits when denoising adds them to the fused log-probabilities."""
    stability: bool = False
    """Whether to measure each owner's stability. It lowers `strength` for the classes of a stable owner, and
    the quality check needs it when there are no validation masks."""
    cache_gb: float = Field(8, gt=0)
    """Disk limit, in GB, of the run's feature cache. Features that exceed it are recomputed on demand."""

    @property
    def measures_stability(self) -> bool:
        return self.enabled and self.stability

    @property
    def architecture(self) -> Architecture:
        return Architecture(
            backbone=self.backbone,
            pretrained=self.pretrained,
            weights=self.weights,
            frozen=True,
            tiles=self.tiles,
        )

    def shares_features_with(self, other: Architecture) -> bool:
        """Return whether `other` has the guide's backbone and weights."""
        backbone_fields = {"backbone", "pretrained", "weights", "tiles"}
        return self.model_dump(include=backbone_fields) == other.model_dump(include=backbone_fields)


Proportion = Annotated[float, Field(ge=0, le=1)]


class LabelSettings(Config):
    """Semi-supervised training on ground-truth labels, with `--from`."""

    warm_start: bool = True
    """Whether to initialise the head from the finished run's student instead of randomly."""
    adapters: int = Field(ge=0, le=1024)
    """Rank of the low-rank adapters added to a frozen backbone that has none; 0 adds none."""
    opening: Proportion
    """Initial fraction of the steps that trains on labelled images only, when there are no source data."""
    fill: bool = True
    """Whether the federation's pseudo-labels fill the unlabelled cells of a partly labelled image."""
    federation: float = Field(1, ge=0)
    """Prior strength of the federation's pseudo-labels. When they are combined with the EMA teacher's
    prediction, their weight is federation / (federation + number of labelled images)."""
    retain: bool = False
    """Whether the federation's pseudo-label of a class keeps the weight federation / (federation + number
    of masks with that class) in an unlabelled cell's target, so that a class in no mask is not forgotten."""
    balance: Proportion = 0.35
    """Class-balancing exponent: a class's loss weight is its frequency to the power -balance."""
    dropout: float = Field(0.4, ge=0, lt=1)
    """Channel dropout probability applied to the student's cached features."""
    ema: float = Field(ge=0, lt=1)
    """Maximum momentum α of the EMA teacher. At 0 the teacher equals the student."""
    threshold: Proportion = 0.968
    """Confidence threshold τ_p. A crop's pseudo-label weight is the fraction of its cells that reach it."""
    class_mix: bool = True
    """Whether to apply ClassMix. If false, the unlabelled crops are used unmixed."""
    target_mix: bool = True
    """Whether to train on the target-to-target ClassMix branch."""
    shift: tuple[Proportion, Proportion] = (0.5, 0.8)
    """Fraction ρ of the two mixed branches' loss weight that goes to the target-to-target branch, at the
    first and at the last step."""
    attenuate: bool = True
    """Whether to scale the labelled branch's loss by w_t when there are source data."""
    saturation: float = Field(0.99, ge=0, lt=1)
    """Saturation rate β of the effective sample count E(n) = (1 − βⁿ) / (1 − β), which determines w_t."""
    coverage: float = Field(0.5, gt=0)
    """Reference ratio r₀ of effective labelled to source image counts, at which w_t reaches 1."""
    offline_threshold: Proportion = 0.5
    """Confidence threshold τ_KD. With source data, a new student trains on its teacher's pseudo-labels
    where their confidence reaches it."""
