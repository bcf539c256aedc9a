from hypothesis import given
from hypothesis import strategies as st

from ucda.common.protocol.messages import SHARD_BYTES, SHARD_IMAGES, split_into_shards


@given(st.lists(st.sampled_from([1, 2**20, 2**23, 2**25]), max_size=80) | st.just([1] * 80))
def test_shards_respect_limits_and_contain_every_image_in_order(byte_counts):
    image_ids = list(range(len(byte_counts)))
    shards = list(split_into_shards(image_ids, byte_counts.__getitem__))
    assert [image_id for shard in shards for image_id in shard] == image_ids
    for shard in shards:
        assert 1 <= len(shard) <= SHARD_IMAGES
        assert len(shard) == 1 or sum(byte_counts[image_id] for image_id in shard) <= SHARD_BYTES
