"""Runs with more frames than `max_images`, limited disk space, or several GPUs."""

import re
import shutil
import threading
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import pytest
import torch

import ucda
from tests.support.constants import QUICK_SETTINGS, STUDENT_WEIGHTS
from tests.support.default_recipe import DEFAULT_RECIPE_SETTINGS, open_guide_cache
from tests.support.files import read_files, write_toml
from tests.support.protocol import intercept_messages
from ucda.api import adapt as adapt_api
from ucda.clients.source import create_app
from ucda.common.atomic_io import write_bytes
from ucda.common.config import merge_tables
from ucda.common.errors import UserError
from ucda.common.models.device import Device, select_device
from ucda.demo.synthetic_scenes import generate_street_scene
from ucda.server.inputs.cost_estimate import check_cost_estimate
from ucda.server.run.stored_run import StoredRun, get_final_supervision
from ucda.server.stages import feature_reader
from ucda.simulation import local_grid


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    """A directory of ten daylight frames, one of dusk, one of fog, and a duplicate of the last."""
    directory = tmp_path_factory.mktemp("frames")
    rng = np.random.default_rng(0)
    for index, style in enumerate(["daylight"] * 10 + ["dusk", "fog"]):
        generate_street_scene(style, rng)[0].save(directory / f"{index:02d}-{style}.png")
    shutil.copy(directory / "11-fog.png", directory / "12-fog.png")
    return directory


@pytest.fixture
def run_adaptation(tmp_path, frames, camvid11, sources):
    def run_with_settings(settings, run_name="run", dry_run=False):
        return ucda.run_adaptation(
            frames,
            classes=camvid11,
            sources=sources["smp"],
            output_directory=tmp_path / run_name,
            settings=settings,
            dry_run=dry_run,
        )

    return run_with_settings


@pytest.fixture
def cost_estimates(monkeypatch):
    """A list that receives the cost estimate of every run."""
    costs = []
    monkeypatch.setattr(
        adapt_api, "check_cost_estimate", lambda *arguments: costs.append(check_cost_estimate(*arguments))
    )
    return costs


def count_file_bytes(directory):
    return sum(map(len, read_files(directory).values()))


def test_owners_receive_a_diverse_subset_and_the_student_trains_on_spare_frames(
    run_cli, tmp_path, frames, sources, monkeypatch
):
    sent_images = set()
    intercept_messages(
        monkeypatch, lambda request, *_: sent_images.update(item.data for item in request.put_images.images)
    )
    config_file = write_toml(tmp_path / "c.toml", DEFAULT_RECIPE_SETTINGS | {"student_images": 10})
    options = ["--images", frames, "--classes", "camvid11", "--source", sources["smp"]]
    options += ["--config", config_file, "--max-images", 4]
    exit_code, _, stderr = run_cli("adapt", "--out", tmp_path / "run", *options)
    assert exit_code == 0 and "Owners get a diverse 4 of 12 frames" in stderr
    run = StoredRun.open(tmp_path / "run")
    assert sent_images == {run.target.images[image_id] for image_id in range(4)}
    names = [record.name for record in run.manifest.images]
    assert {"10-dusk.png", "11-fog.png"} < set(names[:4]) and names[-1] == "12-fog.png"
    pseudo_labels = run.directory.offline_pseudo_labels
    fused_supervision = get_final_supervision(run, ucda.load_run(tmp_path / "run").summary)
    assert pseudo_labels.list_ids() == list(range(10))
    assert all(pseudo_labels[image_id] == fused_supervision[image_id] for image_id in range(4))

    write_toml(config_file, DEFAULT_RECIPE_SETTINGS | {"student_images": 0})
    subset_run = tmp_path / "subset"
    assert run_cli("adapt", "--out", subset_run, *options)[0] == 0
    assert (subset_run / STUDENT_WEIGHTS).read_bytes() != (tmp_path / "run" / STUDENT_WEIGHTS).read_bytes()

    settings = {key: QUICK_SETTINGS[key] for key in ("student", "distil")} | {"student_images": 12}
    ucda.finetune_model(subset_run, output_directory=tmp_path / "derived", settings=settings)
    assert StoredRun.open(tmp_path / "derived").directory.offline_pseudo_labels.list_ids() == list(range(12))


def test_cost_estimate_includes_the_features_of_spare_frames(run_adaptation, cost_estimates, tmp_path):
    for image_count in (0, 12):
        settings = DEFAULT_RECIPE_SETTINGS | {"max_images": 4, "student_images": image_count}
        run_adaptation(settings, str(image_count), dry_run=True)
    cache = open_guide_cache(tmp_path / "0")
    cache.fill_cache()
    bytes_per_image = count_file_bytes(tmp_path / "0" / "features") / len(cache.cached_ids)
    assert cost_estimates[1].disk_bytes - cost_estimates[0].disk_bytes > 8 * bytes_per_image


def test_cost_estimate_is_logged_first_and_bounds_the_actual_cost(run_adaptation, cost_estimates, caplog):
    run = run_adaptation(QUICK_SETTINGS)
    initial_log = caplog.text[: caplog.text.index("Querying owners")]
    assert re.search(r"Expect about .* of disk, .* of traffic and \d+ min", initial_log)
    traffic_bytes = sum(owner.bytes_up + owner.bytes_down for owner in run.summary.owners.values())
    assert traffic_bytes / 2 < cost_estimates[0].traffic_bytes < traffic_bytes * 2
    assert count_file_bytes(run.directory) < cost_estimates[0].disk_bytes


@pytest.mark.parametrize(
    ("disk_gb", "free_bytes", "expected_message"),
    [(1e-4, None, "is allowed. Raise disk_gb"), (50, 1000, "is free. Free some disk space")],
    ids=["disk_gb", "free_space"],
)
def test_run_beyond_the_disk_limit_is_rejected_and_leaves_no_directory(
    run_adaptation, tmp_path, monkeypatch, disk_gb, free_bytes, expected_message
):
    if free_bytes is not None:
        disk_usage = shutil.disk_usage(tmp_path)._replace(free=free_bytes)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: disk_usage)
    with pytest.raises(UserError, match=f"the run needs about .* {expected_message}"):
        run_adaptation(QUICK_SETTINGS | {"disk_gb": disk_gb})
    assert not (tmp_path / "run").exists()


def test_feature_cache_never_exceeds_cache_gb(run_adaptation, tmp_path, monkeypatch):
    cache_sizes = []

    def write_and_measure(path, data):
        write_bytes(path, data)
        cache_sizes.append(count_file_bytes(tmp_path / "run" / "features"))

    monkeypatch.setattr(feature_reader, "write_bytes", write_and_measure)
    run_adaptation(merge_tables(DEFAULT_RECIPE_SETTINGS, {"max_images": 7, "guide": {"cache_gb": 2.6e-4}}))
    assert 1.3e5 < max(cache_sizes) <= 2.6e5


@pytest.mark.parametrize("gpu_count", [1, 2])
def test_gpus_serve_owners_in_parallel_with_one_loaded_model_per_gpu(
    tmp_path, images, camvid11, sources, monkeypatch, finished_run, gpu_count
):
    real_device = select_device()
    thread_state = threading.local()
    first_request_barrier = threading.Barrier(gpu_count, timeout=30)
    rng_lock = threading.Lock()  # unlike real GPUs, the fake ones share one generator
    owner_caches = []
    loaded_model_counts = []
    requests_by_gpu = defaultdict(list)

    @dataclass(frozen=True)
    class FakeGpu(Device):
        """The grid schedules it as a GPU. Its `name` makes the owner compute on the real device."""

        name = real_device.name

        @contextmanager
        def make_current(self):
            thread_state.gpu_index = self.torch_device.index
            if not requests_by_gpu[thread_state.gpu_index]:
                first_request_barrier.wait()  # times out unless every GPU has a request in progress
            with rng_lock:
                yield
                loaded_model_counts.append(len(owner_caches[0]))

    def create_app_and_record_cache(owner_cache):
        owner_caches.append(owner_cache)
        return create_app(owner_cache)

    def record_request(request, *_):
        requests_by_gpu[thread_state.gpu_index].append((request.WhichOneof("body"), request.recipient))

    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: gpu_count)
        fake_gpus = FakeGpu(torch.device("cuda"), real_device.bfloat16).list_replicas()
    monkeypatch.setattr(Device, "list_replicas", lambda _: fake_gpus)
    monkeypatch.setattr(local_grid, "create_app", create_app_and_record_cache)
    intercept_messages(monkeypatch, record_request)
    run = ucda.run_adaptation(
        images,
        classes=camvid11,
        sources=list(sources.values()),
        output_directory=tmp_path / "run",
        settings=QUICK_SETTINGS,
    )

    owner_counts = [len({owner for _, owner in requests_by_gpu[index]}) for index in range(gpu_count)]
    assert owner_counts == ([3] if gpu_count == 1 else [2, 1])
    assert max(loaded_model_counts) == gpu_count
    # An owner's Refine requests of one round are consecutive, so its model is loaded once per round.
    refining_owners = [owner for (kind, owner), _ in groupby(requests_by_gpu[0]) if kind == "refine"]
    assert len(refining_owners) == QUICK_SETTINGS["rounds"] * owner_counts[0]
    assert (run.directory / STUDENT_WEIGHTS).read_bytes() == (finished_run / STUDENT_WEIGHTS).read_bytes()
