"""What a loaded build returns in place of an object whose class it does not have."""

from collections.abc import Iterable
from typing import Any

from fuser.compat.pytorch import pytree


class Record(dict):
    """Its fields can be read by attribute, by key and by position.

    A field hides a method of the same name, as a KV cache's `keys` must.
    """

    __slots__ = ("__class_name__", "__dict__")

    def __init__(
        self, name: str, items: Iterable[tuple[Any, Any]], attributes: Iterable[tuple[str, Any]]
    ) -> None:
        super().__init__(items)
        self.__class_name__ = name
        vars(self).update(attributes)

    def __getattribute__(self, name: str) -> Any:
        is_field = name in self and not name.startswith("__")
        return self[name] if is_field else super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("__"):
            super().__setattr__(name, value)
        else:
            self[name] = value

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) or (isinstance(key, int) and key not in self):
            return Record.to_tuple(self)[key]
        return super().__getitem__(key)

    def __reduce__(self) -> tuple[Any, ...]:
        return Record, (self.__class_name__, [*dict.items(self)], [*vars(self).items()])

    def __repr__(self) -> str:
        fields = ", ".join(f"{key}={value!r}" for key, value in dict.items(self))
        return f"{self.__class_name__}({fields})"

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(dict.values(self))


def _flattened(record: Record) -> tuple[list[Any], Any]:
    absent = tuple(name for name, value in vars(record).items() if value is None)
    return [*dict.values(record)], (record.__class_name__, tuple(record), absent)


def _unflattened(values: Iterable[Any], context: Any) -> Record:
    name, keys, absent = context
    return Record(name, zip(keys, values, strict=True), dict.fromkeys(absent).items())


def _with_keys(record: Record) -> tuple[list[Any], Any]:
    return [(pytree.MappingKey(k), v) for k, v in dict.items(record)], _flattened(record)[1]


pytree.register_pytree_node(Record, _flattened, _unflattened, flatten_with_keys_fn=_with_keys)
