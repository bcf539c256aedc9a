"""Class lists, requests and settings that several test files use."""

SMP_CLASSES = ["Sky", "building", "wall", "road", "pavement", "tree", "car", "truck", "pedestrian"]
COARSE_CLASSES = ["sky", "building", "ground", "car", "bonnet"]
PREDICT_REQUEST = {"images": [0], "views": [{"scale": 1}], "logit_step": 0.1}
TRAINING_CONFIG = {"steps": 4, "batch_size": 1, "crop": [32, 32], "optimiser": "sgd"}
STUDENT_WEIGHTS = "model/model.safetensors"
TINY_VIT = {"backbone": "test_vit", "pretrained": False}
# The sources have random weights, so the default recipe's screening would reject them.
QUICK_SETTINGS = {
    "recipe": "paper",
    "rounds": 2,
    "checkpoint_steps": 2,
    "student": {"backbone": "test_resnet", "pretrained": False, "width": 8},
    "refine": {"steps": 4, "batch_size": 2, "crop": [48, 64]},
    "distil": {"steps": 6, "batch_size": 2, "crop": [48, 64]},
}
