"""Interrupting training, for tests of resumption."""

from ucda.common.training.trainer import Trainer


def interrupt_after_each_checkpoint(monkeypatch):
    """Raise KeyboardInterrupt after each checkpoint is saved. Returns the list that collects their paths."""
    save_checkpoint = Trainer.save_checkpoint
    saved_paths = []

    def save_and_interrupt(trainer, path):
        save_checkpoint(trainer, path)
        saved_paths.append(path)
        raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "save_checkpoint", save_and_interrupt)
    return saved_paths
