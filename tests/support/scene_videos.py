"""Small synthetic frames, and videos of them."""

import av
import numpy as np

from ucda.demo.synthetic_scenes import generate_street_scene


def generate_frame(seed):
    """Return a 96×64 street scene."""
    return generate_street_scene("daylight", np.random.default_rng(seed))[0].resize((96, 64))


def write_video(path, images):
    """Write 96×64 `images` as a video of 10 frames per second."""
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", 10, width=96, height=64, options={"qmin": "1", "qmax": "1"})
        for frame in [*map(av.VideoFrame.from_image, images), None]:
            container.mux(stream.encode(frame))
    return path
