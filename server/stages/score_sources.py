"""Scoring the owners on a sample of the images, without labels: input scale, screening and weight."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ucda.common.data.array_ops import compute_argmax_uint8
from ucda.common.data.class_map import Groups
from ucda.common.errors import UserError
from ucda.common.progress import logger
from ucda.server.method.confusion import Agreement
from ucda.server.method.linear_probe import compute_feature_moments, compute_label_moments
from ucda.server.method.owner_ranking import OwnerMoments, compute_relative_fit, compute_weighted_iou
from ucda.server.method.screening import OwnerPredictions, screen_owners
from ucda.server.method.settings import FusionSettings
from ucda.server.owners.membership import Membership
from ucda.server.owners.prediction_store import STABILITY_REVISION, PredictionStore, format_scale_revision
from ucda.server.run.image_set import ImageSet
from ucda.server.run.results import ScaleSelectionResult, SourceScores, StabilityResult
from ucda.server.stages.feature_cache import FeatureCache

# Another scale's R² must exceed that of scale 1 by this factor, since R² also rewards a loss of detail.
_MIN_SCALE_GAIN = 1.05
_MIN_WEIGHT = 1e-4


class SourceScorer:
    def __init__(
        self,
        membership: Membership,
        target: ImageSet,
        settings: FusionSettings,
        guide_features: FeatureCache | None,
    ) -> None:
        self._membership = membership
        self._target = target
        self._settings = settings
        self._guide_features = guide_features

    def select_scales(self) -> ScaleSelectionResult:
        """Give each owner the trial scale at which the guide's features explain its predictions best."""
        r2_by_owner = {}
        for name, groups in self._membership.active_groups.items():
            r2_by_scale = {}
            for scale in self._membership.list_allowed_scales(name):
                store = PredictionStore(self._target, name, format_scale_revision(scale), len(groups))
                r2_by_scale[scale] = round(float(self._compute_moments(store, groups).compute_r2().mean()), 4)
            best_scale, _ = max(
                r2_by_scale.items(), key=lambda item: item[1] * (_MIN_SCALE_GAIN if item[0] == 1 else 1)
            )
            self._membership.records[name].scale = best_scale
            if best_scale != 1:
                logger.info(f"{name} does best on these frames at {best_scale:g}× their size.")
            r2_by_owner[name] = {str(scale): r2 for scale, r2 in r2_by_scale.items()}
        return ScaleSelectionResult(fit=r2_by_owner)

    def measure_stability(self) -> StabilityResult:
        """Compare each owner's predictions for the sample with those for its rescaled mirror images."""
        stability = {}
        for name, groups in self._membership.active_groups.items():
            revisions = (format_scale_revision(self._membership.records[name].scale), STABILITY_REVISION)
            stores = [PredictionStore(self._target, name, revision, len(groups)) for revision in revisions]
            agreement = Agreement(len(groups))
            # As uint8, an abstention is an id that `Agreement` skips.
            agreement.add(*(self._read_sample_group_ids(store).to(torch.uint8) for store in stores))
            stability[name] = round(compute_weighted_iou(agreement), 4)
        return StabilityResult(stability=stability)

    def score_sources(self, round_index: int, first_scores: SourceScores | None) -> SourceScores:
        """Exclude the owners that contradict the rest, and compute the others' fusion weights.

        Refinement raises a weak owner's fit more than its accuracy, so later rounds keep `first_scores`.
        """
        membership = self._membership
        stores = {
            name: PredictionStore(self._target, name, record.get_revision(round_index), len(record.groups))
            for name, record in membership.records.items()
        }
        if self._settings.screen:
            predictions = {
                name: OwnerPredictions(groups, self._read_sample_group_ids(stores[name]))
                for name, groups in membership.active_groups.items()
            }
            try:
                membership.exclude_owners(screen_owners(predictions, self._target.classes.classes))
            except UserError:
                if not round_index:
                    raise
                return SourceScores(collapse="the refined models contradict each other")
        if first_scores:
            return SourceScores(weight={name: first_scores.weight[name] for name in membership.active_names})
        if not self._guide_features:
            return SourceScores(weight=dict.fromkeys(membership.active_names, 1.0), fit={})
        moments = {
            name: self._compute_moments(stores[name], groups)
            for name, groups in membership.active_groups.items()
        }
        r2_by_owner = {name: owner_moments.compute_r2() for name, owner_moments in moments.items()}
        trust = self._settings.trust
        return SourceScores(
            weight={
                name: max(_MIN_WEIGHT, round(fit**trust, 4))
                for name, fit in compute_relative_fit(moments).items()
            },
            fit={name: round(float(r2.mean()), 4) for name, r2 in r2_by_owner.items()},
            fit_by_group={name: r2.double().round(decimals=4).tolist() for name, r2 in r2_by_owner.items()},
        )

    def _read_sample_group_ids(self, store: PredictionStore) -> Tensor:
        return torch.cat([_read_group_ids(store, image_id) for image_id in self._target.sample_ids])

    @cached_property
    def _feature_moments(self) -> Tensor:
        assert self._guide_features
        sample_tokens = map(self._guide_features.read_tokens, self._target.sample_ids)
        return torch.stack([compute_feature_moments(tokens) for tokens in sample_tokens]).sum(0)

    def _compute_moments(self, store: PredictionStore, groups: Groups) -> OwnerMoments:
        features = self._guide_features
        assert features
        label_moments = []
        label_products = []
        for image_id in self._target.sample_ids:
            one_hot_cells = one_hot(_read_group_ids(store, image_id) + 1, store.group_count + 1)[
                :, 1:
            ].float()
            token_fractions = features.pool_cells_to_tokens(image_id, one_hot_cells.contiguous())
            label_moments.append(compute_label_moments(features.read_tokens(image_id), token_fractions))
            label_products.append((token_fractions.T @ token_fractions).cpu().double())
        return OwnerMoments(
            groups,
            self._feature_moments,
            torch.stack(label_moments).sum(0),
            torch.stack(label_products).sum(0),
        )


def _read_group_ids(store: PredictionStore, image_id: int) -> Tensor:
    """Return each cell's most likely group, or -1 where the owner abstains."""
    logits, abstains = store.read_logits(image_id)
    return compute_argmax_uint8(logits, 0).long().masked_fill(abstains, -1).flatten()
