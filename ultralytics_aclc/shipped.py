"""The trained weights that come with the package."""

from pathlib import Path

_DIRECTORY = Path(__file__).with_name("weights")
_DESCRIPTIONS = {"aclc-thermal.pt": "thermal drone imagery: Person, Car, Bicycle and OtherVehicle"}


def resolve_weights[Name](name: Name) -> Name | Path:
    """The shipped file of that bare name, unless the current directory has its own."""
    return _DIRECTORY / str(name) if str(name) in _DESCRIPTIONS and not Path(str(name)).exists() else name


def describe_shipped_weights() -> str:
    return ", ".join(f"{name} ({description})" for name, description in _DESCRIPTIONS.items())
