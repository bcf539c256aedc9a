"""The real-time student on a first run and on a derived one, and the provenance that its model carries."""

import json

import huggingface_hub
import onnxruntime
import pytest
from PIL import Image

import ucda
from tests.support.constants import TINY_VIT
from tests.support.dataset_layouts import write_image_file
from tests.support.files import write_edited_source
from ucda.common.errors import UserError
from ucda.common.models.backbone import Backbone
from ucda.common.models.device import seed_cpu_rng
from ucda.common.models.segmenter import Preprocessing, Segmenter
from ucda.common.models.serialisation import read_architecture
from ucda.common.models.student import Student
from ucda.server.stages.feature_reader import compute_backbone_digest

pytestmark = pytest.mark.usefixtures("shallow_vit")

LICENCE = "CC-BY-4.0 | <b>see *terms*</b>"
STUDENT = {"pretrained": False, "context": "test_vit", "width": 8}
SETTINGS = {
    "rounds": 0,
    "guide": TINY_VIT | {"strength": 0.02, "stability": False},
    "fusion": {"scales": [], "screen": False},
    "student": STUDENT,
    "distil": {"steps": 3, "batch_size": 2},
    "teacher": {"student": TINY_VIT | {"frozen": True, "width": 8}, "distil": {"steps": 2, "batch_size": 2}},
}


@pytest.fixture(scope="module")
def start_run(tmp_path_factory, images, sources):
    directory = tmp_path_factory.mktemp("secret-project")
    source_file = write_edited_source(sources["smp"], directory / "source.toml", {"licence": LICENCE})
    write_image_file(directory / "val" / "secret-frame.jpg", Image.open(images / "b.JPG").rotate(180))
    write_image_file(directory / "val" / "secret-frame.png", Image.new("L", (96, 64), 3))

    def start_or_resume_run(settings=SETTINGS):
        return ucda.run_adaptation(
            images,
            classes="camvid11",
            sources=[source_file, sources["ucda"]],
            student="realtime",
            settings=settings,
            validation_images=directory / "val",
            validation_labels=directory / "val",
            encoding="camvid11",
            output_directory=directory / "run",
        )

    return start_or_resume_run


def test_first_run_distils_the_usual_student_into_the_realtime_one(start_run):
    run = start_run()
    assert read_architecture(run.directory / "teacher").frozen
    architecture = read_architecture(run.model_directory)
    assert (architecture.backbone, architecture.context) == ("mobilenetv3_large_100.ra_in1k", "test_vit")
    assert {"distil a first student", "label offline", "distil"} <= run.summary.stages.keys()
    assert ucda.load_model(run).predict_mask(Image.new("RGB", (17, 33))).shape == (33, 17)
    assert start_run().summary == run.summary
    with pytest.raises(UserError, match=r"teacher.distil.steps was 2, now 5"):
        start_run(SETTINGS | {"teacher": SETTINGS["teacher"] | {"distil": {"steps": 5, "batch_size": 2}}})


def test_context_features_are_not_taken_from_the_cache_of_the_same_vit_at_another_stride(camvid11):
    def compute_digest(token_pixels):
        with seed_cpu_rng(0):
            net = Student(Backbone("test_vit", frozen=True, token_pixels=token_pixels), len(camvid11))
        return compute_backbone_digest(Segmenter(net, camvid11, Preprocessing()))

    assert compute_digest(8) == compute_digest(8) != compute_digest(25)


def test_provenance_follows_the_model_through_derived_runs_into_its_export(start_run, tmp_path):
    first_run = start_run()
    write_image_file(tmp_path / "labels" / "b.png", Image.new("L", (96, 64), 3))
    tuned_run = ucda.finetune_model(
        first_run,
        labels=tmp_path / "labels",
        encoding="camvid11",
        settings={"tune": {"steps": 2}},
        output_directory=tmp_path / "tuned",
    )
    run = ucda.distil_model(tuned_run, student="realtime", output_directory=tmp_path / "realtime")
    assert run.settings.teacher is None
    ucda.export_model(
        run.model_directory, tmp_path / "model.onnx", shape=(64, 96), images=tmp_path / "labels"
    )

    record_text = (run.model_directory / "provenance.json").read_text()
    record = json.loads(record_text)
    metadata = onnxruntime.InferenceSession(tmp_path / "model.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(metadata["ucda.provenance"]) == record
    manifests = [
        json.loads((path.directory / "run.json").read_text()) for path in (run, tuned_run, first_run)
    ]
    assert [record["run_id"], *record["parent_run_ids"]] == [manifest["id"] for manifest in manifests]
    assert record["ucda_version"] == ucda.__version__
    assert [
        (owner["name"], owner["fingerprint"], owner["share"], owner["licence"]) for owner in record["owners"]
    ] == [
        (name, manifests[-1]["owners"][name], first_run.summary.owners[name].share, licence)
        for name, licence in (("smp", LICENCE), ("ucda", None))
    ]
    (score,) = record["scores"]
    assert (score["miou"], score["image_count"]) == (run.summary.validation.student.miou, 1)

    card = huggingface_hub.ModelCard.load(run.model_directory / "README.md")
    assert card.data.pipeline_tag == "image-segmentation"
    assert card.data.eval_results[0].metric_value == score["miou"]
    assert r"CC-BY-4.0 \| \<b\>see \*terms\*\</b\>" in card.text
    shipped = (record_text + str(card)).encode() + (tmp_path / "model.onnx").read_bytes()
    for private_text in ("secret-", "b.JPG", str(tmp_path.parent)):
        assert private_text.encode() not in shipped
