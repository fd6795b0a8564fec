"""The end of output that is shown only if something fails."""

from collections.abc import AsyncIterator

from agent.worker.masking import Masker

MAX_BYTES = 8 << 10


class Tail:
    """Masks before it cuts, since half a secret would no longer be found."""

    def __init__(self, masker: Masker) -> None:
        self._masker = masker
        self._text = b""

    async def take(self, chunks: AsyncIterator[bytes]) -> None:
        masked = self._masker.stream()
        try:
            async for chunk in chunks:
                self._text = (self._text + masked.feed(chunk))[-MAX_BYTES:]
        finally:
            self._text += masked.flush()

    def __str__(self) -> str:
        return self._text.decode(errors="replace").strip()
