"""Log set-up, the same in every process."""

import logging


def configure_logging(level: int = logging.INFO) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("spectre")
    logger.handlers = [handler]
    logger.setLevel(level)
