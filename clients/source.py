"""The owner's Flower ClientApp. `ucda node init` writes its node config."""

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from ucda.clients.owner import Owner, OwnerConfig
from ucda.common.protocol import messages

OwnerCache = dict[OwnerConfig, Owner]
"""The owners that have a model loaded. An entry lasts until its run closes."""


def read_owner_config(context: Context) -> OwnerConfig:
    # Never from `run_config`, which the coordinator writes.
    values = context.node_config
    required = {key: str(values[key]) for key in ("source", "state", "coordinator_key", "fingerprint")}
    return OwnerConfig(
        **required, is_local=bool(values.get("is_local")), device=str(values.get("device", "auto"))
    )


def create_app(owner_cache: OwnerCache) -> ClientApp:
    """Create a ClientApp that keeps a loaded model in `owner_cache` between the messages of a run."""
    client_app = ClientApp()

    @client_app.query()
    def handle_message(message: Message, context: Context) -> Message:
        config = read_owner_config(context)
        owner = owner_cache.pop(config, None) or Owner(config)
        reply = owner.handle_request(messages.unpack_record(message.content))
        if owner.has_loaded_model:
            owner_cache[config] = owner
        return Message(messages.pack_record(reply), reply_to=message)

    return client_app


app = create_app({})
