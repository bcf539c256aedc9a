import numpy as np
import pytest

import ucda
from tests.support.constants import STUDENT_WEIGHTS
from tests.support.fault_deployment import FAULT_SETTINGS, FRAME_COUNT, FaultDeployment
from ucda.demo.synthetic_scenes import generate_street_scene


@pytest.fixture(scope="session")
def frames(tmp_path_factory):
    directory = tmp_path_factory.mktemp("frames")
    rng = np.random.default_rng(0)
    for index in range(FRAME_COUNT):
        generate_street_scene("daylight", rng)[0].save(directory / f"{index}.png")
    return directory


@pytest.fixture(scope="session")
def expected_weights(tmp_path_factory, frames, camvid11, sources):
    """The student's weights from a local simulation without faults."""
    run = ucda.run_adaptation(
        frames,
        classes=camvid11,
        sources=[sources["smp"], sources["ucda"]],
        output_directory=tmp_path_factory.mktemp("reference-run"),
        settings=FAULT_SETTINGS,
    )
    return (run.directory / STUDENT_WEIGHTS).read_bytes()


@pytest.fixture(scope="module")
def deployment(tmp_path_factory, sources, frames):
    with FaultDeployment(tmp_path_factory.mktemp("deployment"), sources, frames) as deployment:
        yield deployment
