"""Tables of names that installed packages extend through entry points."""

from collections.abc import Mapping
from typing import Any

from streamdet.errors import StreamdetError


class Registry[Entry](dict[str, type[Entry]]):
    """A dict of the built-in classes. `in` and `[]` search the entry points for other names.

    A plugin's class must derive from `base`. If files identify the class by an attribute,
    `named_by` is that attribute's name.
    """

    def __init__(
        self,
        group: str,
        base: Any,
        built_in: Mapping[str, type[Entry]] | None = None,
        named_by: str | None = None,
    ) -> None:
        super().__init__(built_in or {})
        self._group, self._base, self._named_by = group, base, named_by
        self._loaded: dict[str, type[Entry]] = {}

    def list_names(self) -> list[str]:
        """The built-in names, and then those of plugins, which are not imported."""
        return [*self, *sorted({entry.name for entry in self._find_entries()} - set(self))]

    def __contains__(self, name: object) -> bool:
        return (
            super().__contains__(name)
            or name in self._loaded
            or bool(self._find_entries(name=name))
        )

    def __missing__(self, name: str) -> type[Entry]:
        if name not in self._loaded:
            self._loaded[name] = self._load(name)
        return self._loaded[name]

    def _find_entries(self, **filters: Any) -> list[Any]:
        from importlib.metadata import entry_points  # slow to import, and to call

        return list(entry_points(group=self._group, **filters))

    def _load(self, name: str) -> type[Entry]:
        if not (entries := self._find_entries(name=name)):
            raise KeyError(name)
        packages = " and ".join(sorted(entry.dist.name for entry in entries))
        plugin = f"the plugin {name!r} ({self._group}, from {packages})"
        if len({entry.value for entry in entries}) > 1:
            raise StreamdetError(f"{plugin} is installed twice; remove one")
        try:
            loaded = entries[0].load()
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise StreamdetError(f"{plugin} cannot be imported: {cause}") from error
        if not (isinstance(loaded, type) and issubclass(loaded, self._base)):
            raise StreamdetError(f"{plugin} must be a subclass of {self._base.__name__}")
        if missing := getattr(loaded, "__abstractmethods__", None):
            raise StreamdetError(f"{plugin} does not define {', '.join(sorted(missing))}")
        if self._named_by and getattr(loaded, self._named_by, None) != name:
            raise StreamdetError(f"{plugin} must have {self._named_by} = {name!r}")
        return loaded
