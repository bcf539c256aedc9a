"""An owner that runs Flower's unmodified SuperNode, which starts a process for each message."""

from tests.support.constants import QUICK_SETTINGS, STUDENT_WEIGHTS
from tests.support.deployment import Deployment

SETTINGS = QUICK_SETTINGS | {"rounds": 0}


def test_run_with_an_unmodified_supernode_matches_local_simulation(
    tmp_path, images, sources, run_quick_adaptation
):
    with Deployment(tmp_path) as deployment:
        deployment.add_owner("smp", sources["smp"])
        deployment.start_federation()
        deployment.start_stock_node("smp")
        deployment.run_adaptation("deployed", images, SETTINGS)
    local_run = run_quick_adaptation(sources=sources["smp"], settings=SETTINGS)
    expected_weights = (local_run.directory / STUDENT_WEIGHTS).read_bytes()
    assert (tmp_path / "deployed" / STUDENT_WEIGHTS).read_bytes() == expected_weights
