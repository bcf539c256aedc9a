from ucda.common.parallel import prefetch_results


def test_prefetch_preserves_order_and_respects_max_pending():
    consumed_indices = []

    def generate_items():
        for index in range(50):
            consumed_indices.append(index)
            yield -index

    results = prefetch_results(abs, generate_items(), max_pending=3)
    assert next(results) == 0 and len(consumed_indices) == 4
    assert list(results) == list(range(1, 50))
