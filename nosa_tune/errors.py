"""The errors that nosa-tune raises on purpose. Each message names its cause in one line."""


class NosaTuneError(Exception):
    """The base of every error below."""


class InputError(NosaTuneError, ValueError):
    """An argument, prompt or file that cannot be used."""


class CheckpointError(InputError):
    """A checkpoint that is missing, damaged, or needs something that nosa-tune does not compute."""


class CapacityError(NosaTuneError):
    """A job that does not fit the GPU's or the host's memory."""


class NotFiniteError(NosaTuneError, ArithmeticError):
    """Logits that hold NaN or an infinity."""


class DatabaseError(NosaTuneError):
    """A database that cannot be read or written."""


class NotTunedError(NosaTuneError):
    """A tuned config is missing, under `strict=True` or while a CUDA graph is captured."""


class SearchError(NosaTuneError):
    """A search that cannot go on, for a reason other than a candidate."""
