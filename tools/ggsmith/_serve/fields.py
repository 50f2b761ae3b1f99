"""How any body is read. What we cannot honour is refused, and what asks nothing or is unknown is dropped."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Self

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, model_validator

from . import foreign_fields
from .errors import ApiError
from .foreign_fields import ForeignFields

Count = Annotated[int, Field(ge=0, lt=2**31)]


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def listed_texts(value: Any) -> Any:
    """A text may be given as its token ids."""
    return [value] if isinstance(value, list) and value and isinstance(value[0], int) else listed(value)


def check_ids(ids: Iterable[int], count: int, param: str) -> None:
    if (highest := max(ids, default=0)) >= count:
        raise ApiError(f"{param} has the token {highest}. The model's go from 0 to {count - 1}.", param=param)


class Fields(BaseModel):
    """Validation's context is a set, which gets the names that are unknown."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    foreign: ClassVar[ForeignFields] = ForeignFields()

    @classmethod
    def _rewritten(cls, given: dict[str, Any]) -> dict[str, Any]:
        return given

    @model_validator(mode="before")
    @classmethod
    def _what_asks_something(cls, given: Any, info: ValidationInfo) -> Any:
        """Clients write null for what they leave to the server. A foreign field that is kept here is refused."""
        if not isinstance(given, dict):
            return given
        own = {field.alias or name for name, field in cls.model_fields.items()}
        kept = {}
        for name, value in cls._rewritten(given).items():
            if value is None or cls.foreign.asks_nothing(name, value):
                continue
            if name in own or name in cls.foreign.off:
                kept[name] = value
            elif info.context is not None:
                info.context.add(name)
        return kept


class RequestBody(Fields):
    @property
    def has_pictures(self) -> bool:
        return False

    @classmethod
    def parse(cls, raw: bytes, unknown: set[str]) -> Self:
        """Adds the names of the fields that it has never heard of to `unknown`."""
        try:
            given = pydantic_core.from_json(raw.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(f"the body is not valid JSON: {error}. Send a JSON object, in UTF-8.") from None
        return cls.checked(given, unknown)

    @classmethod
    def checked(cls, given: object, unknown: set[str]) -> Self:
        try:
            return cls.model_validate(given, context=unknown)
        except ValidationError as error:
            fault = error.errors(include_url=False, include_input=False)[0]
        param = ".".join(map(str, fault["loc"]))[:200]
        if not param:
            raise ApiError("the body is not a JSON object. Send one.")
        if fault["type"] != "extra_forbidden":
            raise ApiError(f"{param}: {fault['msg']:.300}.", param=param, code="invalid_value")
        name = param.removeprefix("options.")
        replacement = foreign_fields.REPLACEMENTS.get(name, name)
        remedy = f"Use the body's {replacement}" if replacement in cls.model_fields else "Leave it out"
        raise ApiError(f"{param} is not supported. {remedy}.", param=param, code="unsupported_parameter")
