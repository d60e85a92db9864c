"""The types of stored values.

Their bounds are checked when a record is read, from a file or from the database.
"""

from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta

Text = Annotated[str, Meta(pattern="^[^\ud800-\udfff]*$")]
Count = Annotated[int, Meta(ge=0, le=2**53)]
Amount = Annotated[float, Meta(ge=0, le=1e15)]
Positive = Annotated[float, Meta(ge=1e-9, le=1e15)]
if TYPE_CHECKING:
    Scalar = Any
else:
    Scalar = bool | int | Annotated[float, Meta(ge=-1e300, le=1e300)] | Text | None
Json = dict[Text, Scalar]
Choices = dict[Text, list[Scalar]]  # for each name in a space
