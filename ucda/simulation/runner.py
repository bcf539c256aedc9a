"""Local simulation: the coordinator and the owners in one process, over the same protocol as a deployment."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

from ucda.clients.owner import OwnerConfig
from ucda.clients.source_file import Source
from ucda.common.data.classes import ClassSet
from ucda.common.errors import NotFiniteError, UserError
from ucda.common.models.device import Device
from ucda.common.models.segmenter import Segmenter
from ucda.common.progress import logger
from ucda.common.protocol import keys
from ucda.server.app import execute_run
from ucda.server.federation.directory import Federation
from ucda.server.run.stored_run import StoredRun
from ucda.simulation.local_grid import LocalGrid, LocalNode


def check_sources(source_files: Sequence[Path], classes: ClassSet) -> dict[str, str]:
    """Return owner name → model digest. The user is also each owner, so errors give their full cause."""
    sources_by_name: dict[str, Source] = {}
    for source in list(map(Source.read, source_files)):
        other = sources_by_name.setdefault(source.config.name.casefold(), source)
        if other is not source:
            raise UserError(
                f"{source.path}: its name '{source.config.name}' is taken by {other.path}. Change one."
            )
    return {source.config.name: _check_source(source, classes) for source in sources_by_name.values()}


def _check_source(source: Source, classes: ClassSet) -> str:
    try:
        model = source.load_model()
    except NotFiniteError:
        return ""  # the run detects this too, and decides whether to continue without the owner
    matching = source.match_classes(model, classes).describe_matching(model.classes, classes)
    logger.info(f"{source.config.name}: {matching}.")
    return source.compute_digest(model)


def load_source_models(source_files: Sequence[Path]) -> Iterator[Segmenter]:
    """Yield one model at a time, to limit the memory in use."""
    for path in source_files:
        with suppress(NotFiniteError):
            yield Source.read(path).load_model()


def simulate_federation(run: StoredRun, source_files: Sequence[Path], device: Device) -> None:
    """Execute `run` in a temporary federation. The owners are assigned to the device's GPUs in turn."""
    with TemporaryDirectory() as directory:
        federation = Federation(Path(directory))
        coordinator_key = keys.generate_key()
        keys.write_key(federation.key_file, coordinator_key)
        nodes = []
        for path, owner_device in zip(source_files, cycle(device.list_replicas())):
            name = Source.read(path).config.name
            owner_key = keys.generate_key().public_key()
            federation.owner_registry.add_owner(name, owner_key)
            config = OwnerConfig(
                str(path),
                str(run.directory.local_owners / name),
                keys.format_public_key(coordinator_key.public_key()),
                keys.compute_fingerprint(owner_key),
                is_local=True,
                device=owner_device.name,
            )
            nodes.append(LocalNode(config, owner_key, owner_device))
        with LocalGrid(nodes) as grid, device.make_current():
            execute_run(run, grid, federation, device)
