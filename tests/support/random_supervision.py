import torch

from ucda.common.data.supervision import VOID, Supervision


def create_random_supervision(class_count, grid_size, uncertain_fraction):
    """Return supervision in which about a tenth of the cells are void. It uses the global RNG."""
    class_ids = torch.randint(class_count, grid_size, dtype=torch.uint8)
    class_ids = class_ids.masked_fill(torch.rand(grid_size) < 0.1, VOID)
    uncertain = (torch.rand(grid_size) < uncertain_fraction) & (class_ids != VOID)
    positive, negative = (3 * torch.randn(2, int(uncertain.sum()), class_count)).softmax(-1)
    return Supervision(class_ids, uncertain, positive, negative)
