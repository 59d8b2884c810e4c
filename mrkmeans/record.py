"""The base class of objects that are sent between the driver and the tasks, or saved in a checkpoint."""

# Record classes by tag. The tag is the class name, so moving a class to another module does not change its records.
RECORD_TYPES: dict[str, type] = {}


class Record:
    """A dataclass whose fields are built-in values, arrays and other records. formats/wire/records.py serializes it."""

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith("mrkmeans."):  # excludes a user's subclass of KMeans, which is a Record too
            registered_class = RECORD_TYPES.setdefault(cls.__name__, cls)
            assert registered_class.__module__ == cls.__module__, f"two records are named {cls.__name__}"
