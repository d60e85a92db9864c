"""What a generation is asked for, checked before any work, and when each of its sequences ends."""

from dataclasses import dataclass
from typing import NamedTuple

from nosa_tune.checkpoint.text_stream import TextStream
from nosa_tune.engine.sampling import Sampling


class Token(NamedTuple):
    """One new token of one sequence in a batch."""

    sequence: int
    id: int
    # The text that it adds. It is empty while a later token could change it, or complete a stop.
    text: str
    logprob: float  # under the model itself, whatever the temperature


@dataclass(frozen=True)
class Request:
    limits: list[int]
    sampling: Sampling
    stop_ids: frozenset[int]
    stops: list[str]
    pool_blocks: int | None
    shows_markers: bool = False  # with tools, a special token may be what makes an answer a call


class Ending:
    """Follows one sequence to its limit, a stop token or a stop string.

    Its text leaves out any stop string. Special tokens have no text, unless the request shows them.
    One that a stop string spells out stands as a mark while stops are looked for.
    """

    def __init__(self, request: Request, sequence: int, stream: TextStream | None) -> None:
        self._stop_ids = request.stop_ids
        self.left = request.limits[sequence]
        self._stream = stream
        self._held = ""
        self.reached = False
        self._stops = list(request.stops)
        self._marks: dict[int, str] = {}
        self._shown: dict[int, str] = {}
        special_tokens = stream.special if stream else {}
        for token, spelling in special_tokens.items():
            spelt_in = [stop for stop in self._stops if spelling in stop]
            if request.shows_markers and token not in request.stop_ids:
                self._shown[token] = spelling
            elif spelt_in:
                # A surrogate, which no text has.
                self._marks[token] = chr(0xD800 + len(self._marks))
                self._stops += [stop.replace(spelling, self._marks[token]) for stop in spelt_in]

    def text_of(self, token: int) -> str:
        """Takes the sequence's next token, and returns the text that is now certain."""
        self.left -= 1
        self.reached = not self.left or token in self._stop_ids
        if self._stream is None:
            return ""
        text = self._held + self._stream.step(token)
        if token in self._marks:
            text += self._stream.flush() + self._marks[token]
        elif token in self._shown:
            text += self._stream.flush() + self._shown[token]
        without_marks = dict.fromkeys(map(ord, self._marks.values()))
        return self._release(text, self._stream).translate(without_marks)

    def _release(self, text: str, stream: TextStream) -> str:
        """Returns as much of the text as no stop can be part of, and holds the rest back."""
        stops = self._stops
        whole = text + stream.pending() if stops or self.reached else text
        found = [whole.find(stop) for stop in stops if stop in whole]
        if found:
            self.reached = True
            return whole[: min(found)]
        if self.reached:
            return whole
        possible_starts = (
            len(text) - size
            for stop in stops
            for size in range(1, len(stop))
            if text.endswith(stop[:size])
        )
        cut = min(possible_starts, default=len(text))
        self._held = text[cut:]
        return text[:cut]
