"""An unvectorised implementation of Eq. 1-10. Logits are sequences of float64 vectors, one per cell."""

import torch

EPSILON = 1e-6
# Ties occur: if two owners each assign a class to only one cell, both reliabilities are 1 there.
TIE_TOLERANCE = 1e-6


def compute_softmax(logits):
    exponentials = [torch.exp(value) for value in logits]
    return [value / sum(exponentials) for value in exponentials]


def find_argmax(values):
    return max(range(len(values)), key=lambda index: values[index].item())


def find_argmin(values, candidate_indices=None):
    return min(candidate_indices or range(len(values)), key=lambda index: values[index].item())


def compute_prototypes(logits):
    """Eq. 1. Return class id → prototype, for each class that has a cell."""
    class_count = len(logits[0])
    prototypes = {}
    for class_id in range(class_count):
        class_cells = [cell for cell in logits if find_argmax(compute_softmax(cell)) == class_id]
        if class_cells:
            prototypes[class_id] = [
                sum(cell[channel] for cell in class_cells) / len(class_cells)
                for channel in range(class_count)
            ]
    return prototypes


def compute_reliability(cell, prototype):
    """Eq. 2."""
    dot_product = sum(logit * mean for logit, mean in zip(cell, prototype, strict=True))
    cell_norm = sum(logit * logit for logit in cell) ** 0.5
    prototype_norm = sum(mean * mean for mean in prototype) ** 0.5
    return dot_product / (cell_norm * prototype_norm)


def select_owners(logits_by_owner):
    """Eq. 3. Return (u, v, L_p, L_n) for each cell, or None if any cell has a tie.

    The negative class is the least likely class that has a prototype.
    """
    prototype_bank = [compute_prototypes(logits) for logits in logits_by_owner]
    selections = []
    for cell_index in range(len(logits_by_owner[0])):
        cells = [logits[cell_index] for logits in logits_by_owner]
        positive_reliabilities = []
        negative_reliabilities = []
        for cell, prototypes in zip(cells, prototype_bank, strict=True):
            probabilities = compute_softmax(cell)
            positive_class = find_argmax(probabilities)
            negative_class = find_argmin(probabilities, list(prototypes))
            positive_reliabilities.append(compute_reliability(cell, prototypes[positive_class]))
            negative_reliabilities.append(compute_reliability(cell, prototypes[negative_class]))
        positive_owner = find_argmax(positive_reliabilities)
        negative_owner = find_argmin(negative_reliabilities)
        if _is_tied(positive_reliabilities, positive_owner) or _is_tied(
            negative_reliabilities, negative_owner
        ):
            return None
        selections.append((positive_owner, negative_owner, cells[positive_owner], cells[negative_owner]))
    return selections


def _is_tied(values, index):
    return sum(abs(value - values[index]) < TIE_TOLERANCE for value in values) > 1


def compute_source_loss(logits, labels):
    """Eq. 4."""
    total = 0
    for cell, label in zip(logits, labels, strict=True):
        total = total - torch.log(compute_softmax(cell)[label])
    return total / len(logits)


def compute_collaborative_loss(logits, selections, threshold, lambda_ce, lambda_p, lambda_n):
    """Eq. 9, and Eq. 10, which is the same loss on the student's logits."""
    cross_entropy_loss = 0  # Eq. 6
    positive_loss = 0  # Eq. 7
    negative_loss = 0  # Eq. 8
    for cell, (_, _, positive_logits, negative_logits) in zip(logits, selections, strict=True):
        predicted = compute_softmax(cell)
        positive = compute_softmax(positive_logits)
        negative = compute_softmax(negative_logits)
        if max(positive) >= threshold:  # Eq. 5
            cross_entropy_loss -= torch.log(predicted[find_argmax(positive)])
        else:
            for class_id in range(len(cell)):
                positive_loss -= positive[class_id] * torch.log(predicted[class_id])
                negative_loss -= (1 - negative[class_id]) * torch.log(1 - predicted[class_id] + EPSILON)
    return (lambda_ce * cross_entropy_loss + lambda_p * positive_loss + lambda_n * negative_loss) / len(
        logits
    )
