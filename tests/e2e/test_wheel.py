"""The built wheel, installed outside the checkout, beside a user's `common`, `server` and `clients`."""

import json
import os
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import onnx
import pytest
from PIL import Image

import ucda

CHECKOUT = Path(__file__).parents[2]
UV = Path(sysconfig.get_path("scripts"), "uv")
NETWORK_NAMESPACE = ["unshare", "--net", "--map-root-user"]
SOURCE_DIRECTORIES = ("common", "server", "clients")
ONNX_SOURCE = """
<ir_version: 10, opset_import: ["": 18]>
source (float[1, 3, 32, 32] image) => (float[1, 3, 32, 32] logits) { logits = Neg (image) }
"""
USER_SCRIPT = """
import json
import clients, common, server, ucda

mask = ucda.load_model("demo/run").predict_mask("demo/test/images/000.png")
owners = [module.OWNER for module in (clients, common, server)]
print(json.dumps({"owners": owners, "package_file": ucda.__file__, "mask_shape": mask.shape}))
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, as a release is."""
    directory = tmp_path_factory.mktemp("dist")
    subprocess.run(
        [UV, "build", "--quiet", "--python", sys.executable, "-o", directory, CHECKOUT], check=True
    )
    (path,) = directory.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def offline_session(tmp_path_factory, wheel):
    """Runs tests/support/offline_session.py from the wheel, with an empty home directory and no route."""
    if subprocess.run([*NETWORK_NAMESPACE, "true"], check=False).returncode:
        pytest.skip("this user cannot create a network namespace")
    directory = tmp_path_factory.mktemp("offline")
    site_directory = directory / "site"
    install_options = ["--quiet", "--no-deps", "--python", sys.executable, "--target", site_directory]
    subprocess.run([UV, "pip", "install", *install_options, wheel], check=True)
    (site_directory / "segmentation_models_pytorch.py").write_text("raise ImportError")
    (directory / "home").mkdir()
    (directory / "script.py").write_text(USER_SCRIPT)
    onnx.save(onnx.parser.parse_model(ONNX_SOURCE), directory / "source.onnx")
    for name in SOURCE_DIRECTORIES:
        (directory / f"{name}.py").write_text("OWNER = 'user'")
    # None of this process's telemetry opt-outs is passed on: the product must set them itself.
    environment = {
        "HOME": str(directory / "home"),
        "PYTHONPATH": str(site_directory),
        "PATH": f"{site_directory}/bin:{os.environ['PATH']}:/usr/sbin",
        "OMP_NUM_THREADS": "1",
    }
    command = [*NETWORK_NAMESPACE, sys.executable, "-P", CHECKOUT / "tests/support/offline_session.py"]
    result = subprocess.run(
        command, cwd=directory, env=environment, capture_output=True, text=True, timeout=800
    )
    assert result.returncode == 0, result.stderr
    return directory, json.loads(result.stdout)


def test_wheel_holds_only_ucda_with_every_source_file(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    expected_names = {
        str(Path("ucda" if directory in SOURCE_DIRECTORIES else "", path.relative_to(CHECKOUT)))
        for directory in ("ucda", *SOURCE_DIRECTORIES)
        for path in (CHECKOUT / directory).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts and not path.name.startswith(".")
    }
    assert names == expected_names
    assert "ucda/py.typed" in names
    assert wheel.name.startswith(f"ucda-{ucda.__version__}-")


def test_demo_runs_without_extras_and_scores_every_model(offline_session):
    directory, session = offline_session
    title, *source_scores, student_score = session["stdout"]["demo"].splitlines()[-1].split()
    assert title == "mIoU" and len(source_scores) == 3
    assert min(map(float, [student_score, *source_scores])) > 15
    with Image.open(directory / "demo" / "before-after.png") as image:
        assert image.width > image.height


def test_script_imports_both_its_own_modules_and_the_installed_package(offline_session):
    directory, session = offline_session
    assert json.loads(session["stdout"]["script"]) == {
        "owners": ["user"] * 3,
        "package_file": str(directory / "site/ucda/__init__.py"),
        "mask_shape": [96, 160],
    }
    assert session["stdout"]["version"] == f"ucda {ucda.__version__}\n"


def test_commands_make_no_request_and_store_no_identifier(offline_session):
    directory, session = offline_session
    assert session["requests"] == ["CONNECT canary.invalid:443"]
    assert not [path for path in (directory / "home").rglob("*") if path.is_file()]


def test_commands_exit_without_leak_reports(offline_session):
    _, session = offline_session
    assert "Wrote model.onnx" in session["stderr"]["export"]
    assert not [name for name, stderr in session["stderr"].items() if "nanobind" in stderr]


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "ucda", "adapt", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--source" in result.stdout
    assert "typer" in result.stderr and "torch" not in result.stderr
