"""Settings for a short run of the default recipe, and access to its guide's features."""

from functools import partial

from tests.support.constants import QUICK_SETTINGS, TINY_VIT
from ucda.common.config import merge_tables
from ucda.common.models.device import select_device
from ucda.server.run.stored_run import StoredRun
from ucda.server.stages.feature_cache import FeatureCache, FeatureCacheConfig
from ucda.server.stages.model_factory import create_guide

DEFAULT_RECIPE_SETTINGS = merge_tables(
    QUICK_SETTINGS,
    {
        "recipe": "default",
        "rounds": 1,
        "guide": TINY_VIT | {"strength": 0.02},
        "student": TINY_VIT | {"frozen": True},
        "fusion": {"scales": [1.4]},
    },
)


def open_guide_cache(run_directory):
    """Return the guide's feature cache, configured as in the run at `run_directory`."""
    run = StoredRun.open(run_directory)
    config = FeatureCacheConfig.create(run.directory, run.manifest.settings.guide, select_device())
    get_guide = partial(create_guide, run.manifest, run_directory)
    return FeatureCache(config, run.target.images, run.manifest.sent_sizes, get_guide)
