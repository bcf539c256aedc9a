"""Monkey-patching of Flower's private API."""


def replace_attributes(module: object, **attributes: object) -> None:
    """Overwrite existing attributes of `module`, raising AttributeError if one does not exist."""
    for name, value in attributes.items():
        getattr(module, name)  # an incompatible Flower version must fail here, not run unpatched
        setattr(module, name, value)
