"""Images that one test needs."""

import secrets
from contextlib import contextmanager, suppress

from docker.errors import ImageNotFound

from tests.support.fleet import BUSYBOX


@contextmanager
def derived_image(engine, script, name=None, **config):
    """The name of an image in which `script` has run."""
    name = name or f"fleet-test/derived-{secrets.token_hex(4)}"
    container = engine.containers.run(BUSYBOX, ["sh", "-c", script], network="none", detach=True)
    container.wait()
    container.commit(name, conf=config)
    container.remove()
    try:
        yield name
    finally:
        with suppress(ImageNotFound):
            engine.images.remove(name, force=True)
