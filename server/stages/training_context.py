"""What every stage that trains a student shares: its datasets, checkpoints and loss metric."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ucda.common.data.images import read_stored_size
from ucda.common.models.device import Device
from ucda.common.models.segmenter import Segmenter
from ucda.common.models.student import get_student_net
from ucda.common.store import Store
from ucda.common.training.crop_dataset import CropDataset
from ucda.common.training.data_loader import StepDataset
from ucda.common.training.trainer import Objective, Trainer, TrainingConfig
from ucda.server.run.directory import RunDirectory
from ucda.server.run.image_set import ImageSet
from ucda.server.run.settings import Settings
from ucda.server.run.state import RunState
from ucda.server.stages.feature_cache import FeatureCache, FeatureCacheConfig
from ucda.server.stages.feature_reader import FeatureReader


@dataclass(frozen=True)
class TrainingContext:
    settings: Settings
    directory: RunDirectory
    target: ImageSet
    state: RunState
    device: Device

    @cached_property
    def cache_config(self) -> FeatureCacheConfig:
        return FeatureCacheConfig.create(self.directory, self.settings.guide, self.device)

    def create_dataset(
        self,
        model: Segmenter,
        images: Store,
        supervision: Store,
        config: TrainingConfig,
        seed: int,
        image_ids: Sequence[int] | None = None,
        evict_other_features: bool = False,
    ) -> CropDataset:
        """Create crops for `model`, with cached features if its backbone cannot change."""
        features = None
        if get_student_net(model).has_cacheable_features:
            frame_sizes = [read_stored_size(images.get_path(image_id)) for image_id in supervision.list_ids()]
            cache = FeatureCache(self.cache_config, images, frame_sizes, lambda: model)
            if evict_other_features:
                cache.evict_other_features()
            if cache.use_cached_features:
                features = cache.prepare_training_reader()
        rare_class_fraction = self.settings.rare_class_sampling
        return CropDataset(
            images, supervision, len(model.classes), config, seed, 1, features, image_ids, rare_class_fraction
        )

    def open_feature_reader(self, model: Segmenter, fills_cache: bool = False) -> FeatureReader | None:
        """Return the reader of the target images' features, if the backbone of `model` cannot change.

        By default it writes nothing, because the student's training set may have filled `guide.cache_gb`.
        """
        if not get_student_net(model).has_cacheable_features:
            return None
        frame_sizes = self.target.list_sizes(self.target.ids)
        reader = FeatureCache(self.cache_config, self.target.images, frame_sizes, lambda: model).reader
        return reader if fills_cache else replace(reader, cached_ids=range(0))

    def train_model[Item](
        self,
        title: str,
        trainer: Trainer,
        dataset: StepDataset[Item],
        objective: Objective[Item],
        checkpoint_path: Path,
    ) -> None:
        """Train to the last step, recording the loss at each checkpoint."""

        def record_loss() -> None:
            self.state.record_metric(f"loss/{title.lower()}", trainer.step, trainer.mean_loss)
            self.state.save()

        save_interval = self.settings.checkpoint_steps
        trainer.fit_with_checkpoints(title, dataset, objective, checkpoint_path, save_interval, record_loss)
