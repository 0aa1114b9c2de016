"""The part of a script's `logging` configuration that holds in its colocated functions."""

import logging
from typing import NamedTuple


class Configuration(NamedTuple):
    # By the logger's name, which is empty for the root.
    levels: dict[str, int]
    # The level of `logging.disable`.
    disabled: int
    # The format of the root logger's first handler and of its dates, if it has a handler.
    formats: tuple[str | None, str | None] | None


class _Handler(logging.StreamHandler):  # type: ignore[type-arg]
    """Stands on a worker for the handlers of the script."""


_applied: Configuration | None = None


def current() -> Configuration:
    root = logging.getLogger()
    loggers = [
        it for it in list(root.manager.loggerDict.values()) if isinstance(it, logging.Logger)
    ]
    levels = {"": root.level} | {logger.name: logger.level for logger in loggers if logger.level}
    formats = None
    handlers = (handler for logger in (root, *loggers) for handler in logger.handlers)
    if any(not isinstance(handler, logging.NullHandler) for handler in handlers):
        formatter = root.handlers[0].formatter if root.handlers else None
        # Any other may need fields that only the script's records have.
        is_plain = (
            type(formatter) is logging.Formatter and type(formatter._style) is logging.PercentStyle
        )
        formats = (formatter._fmt, formatter.datefmt) if formatter and is_plain else (None, None)
    return Configuration(levels, root.manager.disable, formats)


def apply(configuration: Configuration) -> None:
    """Configures this worker. The clients of one worker share its loggers, so the last one wins."""
    global _applied
    if configuration == _applied:
        return
    earlier, _applied = _applied.levels if _applied else {}, configuration
    for name in earlier.keys() | configuration.levels.keys():
        logging.getLogger(name).setLevel(configuration.levels.get(name, logging.NOTSET))
    logging.disable(configuration.disabled)
    root = logging.getLogger()
    root.handlers = [handler for handler in root.handlers if not isinstance(handler, _Handler)]
    if configuration.formats is not None and not root.handlers:
        handler = _Handler()
        handler.setFormatter(logging.Formatter(*configuration.formats))
        root.addHandler(handler)
